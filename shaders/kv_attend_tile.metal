// A threadgroup attends to one split of the packed cache for a tile of rotated queries, which share
// each read and each decoding. It gives PANELS panels of the result's columns.
//
// The rows of a simdgroup matrix cannot be scaled one by one. So where a query's largest score
// rises, which HEADROOM makes rare, the sums move to `partial`, fade there, and start from zero.
#include "kv_tile.h"

// Only this thread ever touches the run.
INLINE void save(device float* row, uint column, thread float* values, float fade, bool has_saved) {
  if (has_saved) {
    float saved[RUN_VALUES];
    widen(read_run<true>(row, column, 0), saved);
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { values[i] += saved[i]; }
  }
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { values[i] *= fade; }
  write_run<true>(row, column, 0, values);
}

template <typename KeyCodes, typename ValueCodes, uint SIZE, bool PER_COORDINATE, uint PANELS>
kernel void kv_attend_tile(const device uchar* key_codes [[buffer(0)]],
                           const device uchar* value_codes [[buffer(1)]],
                           const device float* scales [[buffer(2)]],
                           const device long* length [[buffer(3)]],
                           const device float* centroids [[buffer(4)]],
                           const device float* rotated [[buffer(5)]],
                           device float* partial [[buffer(6)]],
                           constant AttentionParams& params [[buffer(7)]],
                           uint place [[threadgroup_position_in_grid]],
                           uint own_simdgroup [[simdgroup_index_in_threadgroup]],
                           uint own_lane [[thread_index_in_simdgroup]]) {
  // The operands leave no room for a table for each coordinate.
  using Table = Centroids<SIZE, PER_COORDINATE, RUN_VALUES, 16>;
  using Attend = TileAttention<KeyCodes, ValueCodes, Table, SIZE>;
  constexpr uint ROWS = Attend::ROWS;
  constexpr uint BLOCK = Attend::BLOCK;
  constexpr uint COLUMN_TILES = (SIZE + PANELS * BLOCK - 1) / (PANELS * BLOCK);
  threadgroup float staged[Table::FLOATS];
  threadgroup uint4 left[2 * Attend::SLAB_WORDS];
  threadgroup uint4 right[BLOCK * Attend::ROW_WORDS];
  threadgroup uint4 block_scales[2 * BLOCK / 4];
  threadgroup float fades[ROWS];
  const typename Attend::Memory memory = {left, right, block_scales, {centroids, staged}};
  const uint own_index = own_simdgroup * LANES + own_lane;
  Table::template stage<Attend::THREADS>(memory.table, own_index);

  // Threadgroups that read the same codes are neighbours, so all but the first find them in cache.
  const uint tokens = uint(params.queries.inner_size);
  const uint group = uint(params.queries.middle_size) / uint(params.key_heads);
  const uint row_tiles = divide_up(group * tokens, ROWS);
  const uint first_column = place % COLUMN_TILES * PANELS * BLOCK;
  const uint first_query = place / COLUMN_TILES % row_tiles * ROWS;
  const uint cache_split = place / COLUMN_TILES / row_tiles;
  const uint split = cache_split % uint(params.splits);
  const uint cache_head = cache_split / uint(params.splits);
  const QueryTile tile = {first_query, min(ROWS, group * tokens - first_query), group, tokens,
                          cache_head * group};
  const ulong first_slot = cache_head * ulong(params.capacity);
  const PackedHead head = {key_codes + first_slot * (SIZE * KeyCodes::BITS / 8),
                           value_codes + first_slot * (SIZE * ValueCodes::BITS / 8),
                           scales + 2 * first_slot};

  // A share is whole blocks unless it is the last, so no query sees past its end.
  const long held = length[0];
  const Share share =
      share_of<BLOCK>(oldest_seen(seen_end(held, token_in(tile, 0), params), params),
                      seen_end(held, token_in(tile, ROWS - 1), params), split, uint(params.splits),
                      uint(params.capacity));
  const uint own_place = own_index / GROUP_RUNS;
  const device float* query = rotated + row_in(tile, own_place) * (SIZE + QUERY_EXTRAS);
  const uint end = seen_end(held, token_in(tile, own_place), params);
  const uint oldest = oldest_seen(end, params);
  RowSoftmax state = {oldest, end - oldest, query[SIZE], NO_SCORE, 0.0f};
  const float softcap = float_param(params.softcap) * LOG2_E;

  typename Attend::Sums sums[PANELS];
  UNROLL for (uint panel = 0; panel < PANELS; ++panel) { Attend::Tile::clear(sums[panel]); }
  bool has_saved = false;
  for (uint first = 0;; first += BLOCK) {
    const uint simdgroup = unhoisted(own_simdgroup, first);
    const uint lane = unhoisted(own_lane, first);
    const uint thread_index = simdgroup * LANES + lane;
    const bool is_done = first >= share.count;
    float fade = 1.0f;
    if (!is_done) {
      Attend::score(memory, query, head, share, first, simdgroup, lane, params);
      fade = Attend::soften(state, memory, share.first + first, softcap, thread_index);
    }
    if (lane % GROUP_RUNS == 0) fades[own_place] = fade;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const float least_fade = min(fades[lane], fades[LANES + lane]);
    const bool has_faded = simd_max(uint(least_fade != 1.0f)) != 0;
    if (is_done || (has_faded && first != 0)) {
      NO_UNROLL for (uint panel = 0; panel < PANELS; ++panel) {
        const uint column = first_column + panel * BLOCK + simdgroup % 2 * Attend::DEPTH +
                            lane % GROUP_RUNS * RUN_VALUES;
        UNROLL for (uint strip = 0; strip < 2; ++strip) {
          const uint row = simdgroup / 2 * 16 + strip * 8 + lane / GROUP_RUNS;
          device float* out = partial + offset_of_split(row_in(tile, row), split, SIZE, params);
          float values[RUN_VALUES];
          Attend::take(sums[0], strip, memory, values, simdgroup, lane);
          if (row < tile.count && column < SIZE) save(out, column, values, fades[row], has_saved);
        }
        Attend::Tile::clear(sums[0]);
        Attend::template cycle<PANELS>(sums);
      }
      has_saved = true;
    }
    if (is_done) break;
    NO_UNROLL for (uint panel = 0; panel < PANELS; ++panel) {
      Attend::weigh(sums[0], memory, head, share, first, first_column + panel * BLOCK, simdgroup,
                    lane, params);
      Attend::template cycle<PANELS>(sums);
    }
  }

  const float total = sum_across<1, GROUP_RUNS>(state.total);
  if (own_place >= tile.count || own_lane % GROUP_RUNS != 0 || first_column != 0) return;
  device float* out = partial + offset_of_split(row_in(tile, own_place), split, SIZE, params);
  out[SIZE + SPLIT_LARGEST] = state.largest;
  out[SIZE + SPLIT_TOTAL] = total;
}
