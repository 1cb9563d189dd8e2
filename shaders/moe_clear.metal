// Zeroes the rows of dropped entries, which are in no tile. A simdgroup takes an entry.
#include "expert_params.h"

template <typename T, typename Id>
kernel void moe_clear(const device Id* ids [[buffer(0)]],
                      device T* y [[buffer(1)]],
                      constant ExpertParams& params [[buffer(2)]],
                      uint index [[thread_position_in_grid]]) {
  const uint entry = index / LANES;
  if (entry >= uint(params.entries)) return;
  const long id = long(ids[params.first_entry + entry]);
  if (id >= 0 && id < params.experts) return;
  for (uint output = index % LANES; output < uint(params.outputs); output += LANES) {
    y[y_offset_of(entry, output, params)] = static_cast<T>(0.0f);
  }
}
