// Writes the routing plan from the experts' counts, with a threadgroup for each expert.
#include "routing.h"

template <typename Id, uint SIMDGROUPS>
kernel void moe_place(const device Id* ids [[buffer(0)]],
                      const device int* counts [[buffer(1)]],
                      device RouteTile* tiles [[buffer(2)]],
                      device int* slots [[buffer(3)]],
                      constant RouteParams& params [[buffer(4)]],
                      uint expert [[threadgroup_position_in_grid]],
                      uint simdgroup [[simdgroup_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  constexpr uint THREADS = SIMDGROUPS * LANES;
  threadgroup uint tile_totals[SIMDGROUPS];
  threadgroup uint entry_totals[SIMDGROUPS];
  const uint thread_index = simdgroup * LANES + lane;
  const uint height = uint(params.height);
  const uint count = uint(counts[expert]);
  const bool is_last = expert + 1 == uint(params.experts);
  if (count == 0 && !is_last) return;

  uint earlier_tiles = 0;
  for (uint other = thread_index; other < expert; other += THREADS) {
    earlier_tiles += divide_up(uint(counts[other]), height);
  }
  const uint first_tile =
      scan_threads<SIMDGROUPS>(earlier_tiles, tile_totals, simdgroup, lane).total;
  const uint own_tiles = divide_up(count, height);
  // The last expert also marks the tiles that are left over.
  const uint listed_tiles = is_last ? uint(params.tiles) - first_tile : own_tiles;
  for (uint t = thread_index; t < listed_tiles; t += THREADS) {
    tiles[first_tile + t].expert = t < own_tiles ? int(expert) : -1;
    tiles[first_tile + t].entries = t < own_tiles ? int(min(height, count - t * height)) : 0;
  }

  // Each thread takes a stretch of entries, so that one scan puts them all in order.
  const device Id* chunk = ids + params.first_entry;
  const uint stretch = divide_up(uint(params.entries), THREADS);
  const uint begin = thread_index * stretch;
  const uint end = min(begin + stretch, uint(params.entries));
  uint found = 0;
  for (uint entry = begin; entry < end; ++entry) found += chunk[entry] == Id(expert) ? 1 : 0;
  device int* run = slots + first_tile * height;
  uint slot = scan_threads<SIMDGROUPS>(found, entry_totals, simdgroup, lane).before;
  for (uint entry = begin; found > 0 && entry < end; ++entry) {
    if (chunk[entry] == Id(expert)) run[slot++] = int(entry);
  }
  for (slot = count + thread_index; slot < own_tiles * height; slot += THREADS) run[slot] = -1;
}
