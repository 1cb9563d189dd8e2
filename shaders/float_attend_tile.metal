// A threadgroup attends to one split of a float cache for a tile of embedded queries, which share
// each read.
//
// The plan includes a matrix_tile.h before this.
#include "float_tile.h"

// Where a query's factor lies among the diagonal matrices.
INLINE uint on_diagonal(uint row) {
  return 8 * row + row % 8;
}

// Among the result's [batch, tokens, heads].
INLINE ulong result_row(QueryTile tile, uint place, uint sequence, uint heads) {
  return ulong((sequence * tile.tokens + token_in(tile, place)) * heads + head_in(tile, place));
}

template <typename T,
          typename Element,
          uint KEY_PANELS,
          uint VALUE_PANELS,
          uint ROWS,
          uint SIMD_ROWS,
          uint SHARERS,
          uint BLOCK,
          uint PANEL,
          uint STEP,
          bool AHEAD>
kernel void float_attend_tile(const device T* embedded [[buffer(0)]],
                              const device T* key_cache [[buffer(1)]],
                              const device T* value_cache [[buffer(2)]],
                              const device long* lengths [[buffer(3)]],
                              const device uchar* keep [[buffer(4)]],
                              const device T* sinks [[buffer(5)]],
                              device T* y [[buffer(6)]],
                              device float* partial [[buffer(7)]],
                              constant FloatAttentionParams& params [[buffer(8)]],
                              uint place [[threadgroup_position_in_grid]],
                              uint own_simdgroup [[simdgroup_index_in_threadgroup]],
                              uint own_lane [[thread_index_in_simdgroup]]) {
  using Tile = FloatTile<T, Element, KEY_PANELS, VALUE_PANELS, ROWS, SIMD_ROWS, SHARERS, BLOCK,
                         PANEL, STEP, AHEAD>;
  threadgroup uint4 memory[Tile::WORDS];
  threadgroup float diagonals[8 * ROWS];

  const long given_length = lengths[0];
  const uint key_size = uint(params.key_size);
  const uint value_size = uint(params.value_size);
  const uint capacity = uint(params.capacity);
  const uint group = uint(params.group);
  const uint tokens = uint(params.tokens);
  const uint splits = uint(params.splits.value);
  // Threadgroups that read the same positions are neighbours. Those with the most start first.
  const uint cache_split = place / uint(params.tiles.value);
  const uint first_query = ((cache_split + 1) * uint(params.tiles.value) - 1 - place) * ROWS;
  const uint cache_head = quotient(cache_split, params.splits);
  const uint split = cache_split - cache_head * splits;
  const uint sequence = quotient(cache_head, params.key_heads);
  const uint key_head = cache_head - sequence * uint(params.key_heads.value);
  const QueryTile tile = {first_query, min(ROWS, group * tokens - first_query), group, tokens,
                          key_head * group};

  // A share is whole blocks unless it is the last, so no query sees past its end.
  const bool fits = is_room_at(given_length, params);
  const uint length = fits ? uint(given_length) : 0;
  const uint start = oldest_seen_from(length + token_in(tile, 0), params);
  const uint end = fits ? length + token_in(tile, ROWS - 1) + 1 : start;
  const Share share = share_of<BLOCK>(start, end, split, splits, capacity);
  const CacheShare<T> cache = {key_cache + cache_head * ulong(capacity * key_size),
                               value_cache + cache_head * ulong(capacity * value_size), share};
  const device uchar* kept_row = keep + sequence * ulong(uint(params.positions)) + share.first;

  const uint own_index = own_simdgroup * LANES + own_lane;
  Run<T> runs[Tile::HELD_RUNS];
  if (share.count != 0) {
    if (AHEAD) Tile::load(runs, cache.keys, key_size, 0, share, 0, own_index, params);
    if (Tile::IS_PAIRED) {
      Tile::load(runs + Tile::LOADS, cache.values, value_size, 0, share, 0, own_index, params);
    }
    const device T* queries =
        embedded + ulong(cache_head * group * tokens + first_query) * key_size;
    Tile::stage_queries(memory, queries, tile.count, key_size, own_index);
  }
  for (uint i = own_index; i < 8 * ROWS; i += Tile::THREADS) diagonals[i] = 0.0f;

  const uint own_position = length + token_in(tile, Tile::own_row(own_simdgroup, own_lane));
  const uint oldest = oldest_seen_from(own_position, params);
  QuerySoftmax state = {oldest, own_position + 1 - oldest, NO_SCORE, fits ? 0.0f : NAN};
  typename Tile::Results::Sums sums[VALUE_PANELS];
  UNROLL for (uint panel = 0; panel < VALUE_PANELS; ++panel) { Tile::Results::clear(sums[panel]); }
  // A small tile has no queries for the last simdgroups to soften.
  const bool softens = Tile::TEAM * ROWS == Tile::THREADS || own_simdgroup * Tile::TEAMS < ROWS;

  for (uint first = 0; first < share.count; first += BLOCK) {
    const uint simdgroup = unhoisted(own_simdgroup, first);
    const uint lane = unhoisted(own_lane, first);
    const uint thread_index = simdgroup * LANES + lane;
    uchar kept[BLOCK / LANES];
    UNROLL for (uint i = 0; i < BLOCK / LANES; ++i) {
      kept[i] = kept_row[min(first + i * LANES + lane, share.count - 1)];
    }

    typename Tile::Scores::Sums products;
    Tile::Scores::clear(products);
    NO_UNROLL for (uint panel = 0; panel < KEY_PANELS; ++panel) {
      Tile::stage_keys(memory, runs, cache, panel, first, thread_index, params);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      Tile::score(products, memory, panel, key_size, simdgroup, lane);
    }
    Tile::publish(products, memory, simdgroup, lane);

    const ulong padding = Tile::padding_of(kept, lane);
    Tile::stage_values(memory, runs, cache, 0, first, padding, thread_index, params);
    if (softens) {
      const float fade =
          Tile::soften(state, memory, share.first + first, padding, simdgroup, lane, params);
      if (lane < Tile::TEAMS) diagonals[on_diagonal(Tile::own_row(simdgroup, lane))] = fade;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const threadgroup float* fades = diagonals + simdgroup / SHARERS * SIMD_ROWS * 8;
    if (first != 0 && simd_max(uint(fades[on_diagonal(lane % SIMD_ROWS)] != 1.0f)) != 0) {
      UNROLL for (uint panel = 0; panel < VALUE_PANELS; ++panel) {
        Tile::Results::scale(sums[panel], fades, lane);
      }
    }

    Tile::weigh(sums[0], memory, share.count - first, simdgroup, lane);
    UNROLL for (uint panel = 1; panel < VALUE_PANELS; ++panel) {
      Tile::stage_values(memory, runs, cache, panel, first, padding, thread_index, params);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      Tile::weigh(sums[panel], memory, share.count - first, simdgroup, lane);
    }
  }

  // The first split takes the sinks. Each query leaves the last factor for its sums.
  const uint heads = uint(params.key_heads.value) * group;
  const uint saved_size = value_size + SPLIT_EXTRAS;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (softens) {
    const uint row = Tile::own_row(own_simdgroup, own_lane);
    const bool has_sink = params.has_sinks != 0 && split == 0;
    const float sink = has_sink ? float(sinks[head_in(tile, row)]) * LOG2_E : -INFINITY;
    const float largest = max(state.largest, sink);
    const float fade = exp2(state.largest - largest);
    const float total =
        fma(sum_across<Tile::TEAMS, LANES>(state.total), fade, exp2(sink - largest));
    if (own_lane < Tile::TEAMS) {
      diagonals[row] = splits == 1 ? fade * inverse_of_total(total) : fade;
      if (splits > 1 && row < tile.count) {
        device float* saved =
            partial + (result_row(tile, row, sequence, heads) * splits + split) * saved_size;
        saved[value_size + SPLIT_LARGEST] = largest;
        saved[value_size + SPLIT_TOTAL] = total;
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  UNROLL for (uint strip = 0; strip < SIMD_ROWS / 8; ++strip) {
    const uint row = own_simdgroup / SHARERS * SIMD_ROWS + 8 * strip + own_lane / GROUP_RUNS;
    const ulong out = result_row(tile, row, sequence, heads);
    const float factor = diagonals[row];
    UNROLL for (uint panel = 0; panel < VALUE_PANELS; ++panel) {
      const threadgroup uint4* staged =
          Tile::take(sums[panel], strip, memory, own_simdgroup, own_lane);
      NO_UNROLL for (uint i = own_lane % GROUP_RUNS * RUN_VALUES; i < Tile::SIMD_COLUMNS;
                     i += GROUP_VALUES) {
        const uint column = panel * PANEL + own_simdgroup % SHARERS * Tile::SIMD_COLUMNS + i;
        if (row >= tile.count || column >= value_size) break;
        float results[RUN_VALUES];
        read_staged(staged + i / 4, results);
        UNROLL for (uint j = 0; j < RUN_VALUES; ++j) { results[j] *= factor; }
        if (splits == 1) {
          write_run<true>(y + out * value_size, column, value_size, results);
        } else {
          write_run<true>(partial + (out * splits + split) * saved_size, column, value_size,
                          results);
        }
      }
    }
  }
}
