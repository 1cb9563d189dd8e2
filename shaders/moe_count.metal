// Counts the entries that chose each expert, with a threadgroup for each.
#include "routing.h"

template <typename Id, uint SIMDGROUPS>
kernel void moe_count(const device Id* ids [[buffer(0)]],
                      device int* counts [[buffer(1)]],
                      constant RouteParams& params [[buffer(2)]],
                      uint expert [[threadgroup_position_in_grid]],
                      uint simdgroup [[simdgroup_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  threadgroup uint totals[SIMDGROUPS];
  const device Id* chunk = ids + params.first_entry;
  const uint thread_index = simdgroup * LANES + lane;
  uint count = 0;
  for (uint entry = thread_index; entry < uint(params.entries); entry += SIMDGROUPS * LANES) {
    count += chunk[entry] == Id(expert) ? 1 : 0;
  }
  const Scan scan = scan_threads<SIMDGROUPS>(count, totals, simdgroup, lane);
  if (thread_index == 0) counts[expert] = int(scan.total);
}
