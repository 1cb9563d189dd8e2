// A threadgroup attends to one split of the sequence, for HEADS queries that share a key head. In a
// round, each team of team_softmax.h loads DEPTH positions at once.
//
// Time is mostly two trips to memory: for the length and the token, and then for the cache. The
// token's own key and value never come from the slot that another threadgroup may be writing.
#include "share.h"
#include "team_softmax.h"

// Runs lie a word apart in threadgroup memory, so that a team's lanes use different banks.
INLINE uint spaced(uint column) {
  return column + column / RUN_VALUES;
}

// What makes one value of a head, normalised and rotated, but for the norm's scale.
struct Turn {
  uint column;
  uint partner;
  float own_factor;
  float partner_factor;
};

// Each load is made whether or not it is wanted, so that no branch keeps it waiting for another.
template <typename T>
INLINE Turn turn_of(uint column, const device T* cosines, const device T* sines, uint turned) {
  const bool is_turned = column < turned;
  const bool is_low = column < turned / 2;
  const float cosine = float(cosines[is_turned ? column : 0]);
  const float sine = float(sines[is_turned ? column : 0]);
  const uint partner = is_low ? column + turned / 2 : column - turned / 2;
  return {column, partner, is_turned ? cosine : 1.0f, is_turned ? (is_low ? -sine : sine) : 0.0f};
}

template <typename T>
INLINE Turn weighed(Turn turn, const device T* norm, bool has_norm, bool one_plus) {
  const float own = float(norm[turn.column]) + (one_plus ? 1.0f : 0.0f);
  const float partner = float(norm[turn.partner]) + (one_plus ? 1.0f : 0.0f);
  turn.own_factor *= has_norm ? own : 1.0f;
  turn.partner_factor *= has_norm ? partner : 1.0f;
  return turn;
}

template <uint PARTS>
INLINE float norm_scale(const threadgroup float* squares, long inverse_size, long eps) {
  float sum = 0.0f;
  UNROLL for (uint part = 0; part < PARTS; ++part) { sum += squares[part]; }
  return rsqrt(fma(sum, float_param(inverse_size), float_param(eps)));
}

// The cached positions that one split sees. Position `first + i` is in slot `slot + i`, or wraps.
struct Span {
  uint first;
  uint count;
  uint slot;
  bool is_last;
};

// Each split has a multiple of STEP, until none are left. A small cache has a split for each
// ROUND, so a sequence gets the same shares, and the same bits, at any capacity.
template <uint STEP, uint ROUND>
INLINE Span span_of(uint oldest, uint length, uint split, constant FloatAttentionParams& params) {
  const uint cached = length - oldest + (params.has_token != 0 ? 0 : 1);
  const uint steps = divide_up(cached, STEP);
  const uint even = quotient(steps + uint(params.splits.value) - 1, params.splits) * STEP;
  const uint share = max(cached <= uint(params.unsplit) ? cached : even, ROUND);
  const uint before = min(split * share, cached);
  const bool is_last = (split == 0 || before < cached) && cached - before <= share;
  return {oldest + before, min(share, cached - before), slot_of(oldest + before, params), is_last};
}

// One head of the cache, and its sequence's row of `keep`.
template <typename T>
struct CacheHead {
  device T* keys;
  device T* values;
  const device uchar* keep;
};

// A team's positions of a round: `first`, and others as far apart as there are teams. Lanes beyond
// the span or the head read its end again, and nothing comes of it.
template <uint TEAM, uint DEPTH, typename T, uint RUNS>
INLINE void load_round(thread KeyValue<T, RUNS>* positions,
                       CacheHead<T> cache,
                       Span span,
                       uint first,
                       uint first_column,
                       constant FloatAttentionParams& params) {
  const uint key_size = uint(params.key_size);
  const uint value_size = uint(params.value_size);
  UNROLL for (uint p = 0; p < DEPTH; ++p) {
    const uint index = min(first + p * (LANES / TEAM), span.count - 1);
    // Of a slot that has not wrapped, the difference overflows.
    const uint slot = min(span.slot + index, span.slot + index - uint(params.capacity));
    UNROLL for (uint r = 0; r < RUNS; ++r) {
      const uint column = first_column + r * TEAM * RUN_VALUES;
      positions[p].key[r] = run_of_slot<T>(cache.keys, slot, column, key_size);
      positions[p].value[r] = run_of_slot<T>(cache.values, slot, column, value_size);
    }
    positions[p].is_seen = cache.keep[span.first + index];
  }
}

template <typename T, uint TEAM, uint RUNS, uint HEADS, uint DEPTH, uint SIMDGROUPS>
kernel void float_attend(const device T* queries [[buffer(0)]],
                         device T* key_cache [[buffer(1)]],
                         device T* value_cache [[buffer(2)]],
                         const device long* lengths [[buffer(3)]],
                         const device uchar* keep [[buffer(4)]],
                         const device T* sinks [[buffer(5)]],
                         const device T* keys [[buffer(6)]],
                         const device T* values [[buffer(7)]],
                         const device T* cosines [[buffer(8)]],
                         const device T* sines [[buffer(9)]],
                         const device T* query_norm [[buffer(10)]],
                         const device T* key_norm [[buffer(11)]],
                         const device T* value_norm [[buffer(12)]],
                         device T* y [[buffer(13)]],
                         device float* partial [[buffer(14)]],
                         constant FloatAttentionParams& params [[buffer(15)]],
                         uint place [[threadgroup_position_in_grid]],
                         uint simdgroup [[simdgroup_index_in_threadgroup]],
                         uint lane [[thread_index_in_simdgroup]]) {
  using Softmax = TeamSoftmax<T, TEAM, RUNS, HEADS>;
  constexpr uint THREADS = SIMDGROUPS * LANES;
  constexpr uint TEAMS = LANES / TEAM;
  constexpr uint ROUND = SIMDGROUPS * TEAMS * DEPTH;
  constexpr uint WIDTH = TEAM * RUNS * RUN_VALUES;
  constexpr uint TEAM_PITCH = TEAM * (RUN_VALUES + 1);
  constexpr uint PITCH = RUNS * TEAM_PITCH;
  // The simdgroups that read the token. They are the last, which have the fewest positions.
  constexpr uint PARTS = WIDTH < THREADS ? WIDTH / LANES : SIMDGROUPS;
  // The token's rows are its queries, and then these.
  constexpr uint KEY = HEADS;
  constexpr uint VALUE = HEADS + 1;
  threadgroup float token[(HEADS + 2) * PITCH];
  threadgroup float token_squares[(HEADS + 2) * PARTS];
  threadgroup float sums[SIMDGROUPS * HEADS * PITCH];
  threadgroup float largests[SIMDGROUPS * HEADS];
  threadgroup float totals[SIMDGROUPS * HEADS];

  const long given_length = lengths[0];
  const uint key_size = uint(params.key_size);
  const uint value_size = uint(params.value_size);
  const uint capacity = uint(params.capacity);
  const uint group = uint(params.group);
  const uint splits = uint(params.splits.value);
  // Threadgroups that read the same positions are neighbours, and so run at the same time.
  const uint cache_split = quotient(place, params.tiles);
  const uint first_member = (place - cache_split * uint(params.tiles.value)) * HEADS;
  const uint cache_head = quotient(cache_split, params.splits);
  const uint split = cache_split - cache_head * splits;
  const uint sequence = quotient(cache_head, params.key_heads);
  const uint key_head = cache_head - sequence * uint(params.key_heads.value);
  const uint first_head = key_head * group + first_member;
  // Spare places repeat the last head.
  const uint last_member = min(HEADS, group - first_member) - 1;
  const uint own_member = lane % HEADS;
  const bool has_token = params.has_token != 0;
  const bool has_value_norm = params.has_value_norm != 0;
  const uint team = lane / TEAM;
  const uint first_column = lane % TEAM * RUN_VALUES;
  const CacheHead<T> cache = {key_cache + cache_head * ulong(capacity * key_size),
                              value_cache + cache_head * ulong(capacity * value_size),
                              keep + sequence * ulong(uint(params.positions))};

  const T given_sink = sinks[params.has_sinks != 0 ? first_head + min(own_member, last_member) : 0];

  // A thread takes a column of all of the token's rows.
  const uint part = SIMDGROUPS - 1 - simdgroup;
  float squares[HEADS + 2];
  UNROLL for (uint row = 0; row <= VALUE; ++row) { squares[row] = 0.0f; }
  if (part < PARTS) {
    const bool one_plus = params.norm_one_plus != 0;
    const ulong angles = sequence * ulong(uint(params.angles_stride));
    const device T* key = keys + offset_of_head(params.keys, sequence, key_head);
    const device T* value = values + offset_of_head(params.values, sequence, key_head);
    for (uint column = part * LANES + lane; column < WIDTH; column += THREADS) {
      const Turn turn =
          turn_of(min(column, key_size - 1), cosines + angles, sines + angles, uint(params.turned));
      const Turn query_turn = weighed(turn, query_norm, params.has_query_norm != 0, one_plus);
      const Turn key_turn = weighed(turn, key_norm, params.has_key_norm != 0, one_plus);
      float owns[HEADS + 1], partners[HEADS + 1];
      UNROLL for (uint row = 0; row <= KEY; ++row) {
        const uint head = first_head + min(row, last_member);
        const device T* x =
            row == KEY ? key : queries + offset_of_head(params.queries, sequence, head);
        owns[row] = float(x[turn.column]);
        partners[row] = float(x[turn.partner]);
      }
      threadgroup float* rows = token + spaced(column);
      const uint value_column = has_token ? min(column, value_size - 1) : 0;
      const float own_value = float(value[value_column]);
      const float gain = float(value_norm[has_value_norm ? value_column : 0]);
      rows[VALUE * PITCH] = own_value * (has_value_norm ? gain + (one_plus ? 1.0f : 0.0f) : 1.0f);
      squares[VALUE] += column < value_size ? own_value * own_value : 0.0f;
      UNROLL for (uint row = 0; row <= KEY; ++row) {
        const Turn own = row == KEY ? key_turn : query_turn;
        const float turned = fma(owns[row], own.own_factor, partners[row] * own.partner_factor);
        rows[row * PITCH] = column < key_size ? turned : 0.0f;
        squares[row] += column < key_size ? owns[row] * owns[row] : 0.0f;
      }
    }
  }

  // The rest of the token's preparation waits for nothing, so it runs during these loads.
  const bool fits = is_room_at(given_length, params);
  const uint length = fits ? uint(given_length) : 0;
  uint oldest = oldest_seen_from(length, params);
  if (params.skips_padding != 0) oldest = after_padding(Kept{cache.keep}, oldest, length, lane);
  const Span span = span_of<TEAMS * DEPTH, ROUND>(oldest, length, split, params);
  const uint count = fits ? span.count : 0;
  uint first = simdgroup * TEAMS * DEPTH;
  KeyValue<T, RUNS> positions[DEPTH];
  if (first < count)
    load_round<TEAM, DEPTH>(positions, cache, span, first + team, first_column, params);
  const uchar is_token_kept = cache.keep[length];

  if (part < PARTS && (params.has_query_norm != 0 || params.has_key_norm != 0 || has_value_norm)) {
    UNROLL for (uint row = 0; row <= VALUE; ++row) { squares[row] = simd_sum(squares[row]); }
    if (lane == 0) {
      UNROLL for (uint row = 0; row <= VALUE; ++row) {
        token_squares[row * PARTS + part] = squares[row];
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const threadgroup float* own_runs = token + spaced(first_column);
  Softmax state;
  state.scale = float_param(params.scale) * LOG2_E;
  if (params.has_query_norm != 0) {
    state.scale *=
        norm_scale<PARTS>(token_squares + own_member * PARTS, params.inverse_key_size, params.eps);
  }
  state.largest = NO_SCORE;
  state.total = fits ? 0.0f : NAN;
  UNROLL for (uint h = 0; h < HEADS; ++h) {
    UNROLL for (uint r = 0; r < RUNS; ++r) {
      const threadgroup float* query = own_runs + (h ^ own_member) * PITCH + r * TEAM_PITCH;
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        state.queries[h][r * RUN_VALUES + i] = query[i];
        state.sums[h][r * RUN_VALUES + i] = 0.0f;
      }
    }
  }

  const float softcap = float_param(params.softcap) * LOG2_E;
  while (first < count) {
    UNROLL for (uint p = 0; p < DEPTH; ++p) {
      if (first + team + p * TEAMS >= count) positions[p].is_seen = 0;
    }
    Softmax::template attend<DEPTH>(state, positions, softcap, NO_SCORE);
    first += ROUND;
    if (first >= count) break;
    load_round<TEAM, DEPTH>(positions, cache, span, first + team, first_column, params);
  }

  // The simdgroup with the fewest positions takes the token's own, and the sinks.
  if (fits && span.is_last && simdgroup == SIMDGROUPS - 1) {
    const float key_scale =
        params.has_key_norm != 0
            ? norm_scale<PARTS>(token_squares + KEY * PARTS, params.inverse_key_size, params.eps)
            : 1.0f;
    const float value_scale = has_value_norm
                                  ? norm_scale<PARTS>(token_squares + VALUE * PARTS,
                                                      params.inverse_value_size, params.eps)
                                  : 1.0f;
    const bool stores = has_token && team == 0 && first_member == 0;
    const uint slot = slot_of(length, params);
    KeyValue<T, RUNS> own;
    own.is_seen = has_token && team == 0 ? is_token_kept : 0;
    UNROLL for (uint r = 0; r < RUNS; ++r) {
      const uint column = first_column + r * TEAM * RUN_VALUES;
      float key[RUN_VALUES], value[RUN_VALUES];
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        key[i] = own_runs[KEY * PITCH + r * TEAM_PITCH + i] * key_scale;
        value[i] = own_runs[VALUE * PITCH + r * TEAM_PITCH + i] * value_scale;
      }
      own.key[r] = narrow<T>(key);
      own.value[r] = narrow<T>(value);
      if (stores && column < key_size)
        write_run<true>(cache.keys, slot * key_size + column, 0, key);
      if (stores && column < value_size) {
        write_run<true>(cache.values, slot * value_size + column, 0, value);
      }
    }
    const float sink = params.has_sinks != 0 ? float(given_sink) * LOG2_E : -INFINITY;
    Softmax::template attend<1>(state, &own, softcap, sink);
    if (team == 0) state.total += exp2(sink - state.largest);
  }

  Softmax::join_teams(state);
  if (team == 0) {
    UNROLL for (uint h = 0; h < HEADS; ++h) {
      UNROLL for (uint r = 0; r < RUNS; ++r) {
        const uint row = simdgroup * HEADS + (h ^ own_member);
        threadgroup float* run = sums + row * PITCH + spaced(first_column) + r * TEAM_PITCH;
        UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { run[i] = state.sums[h][r * RUN_VALUES + i]; }
      }
    }
  }
  if (lane < HEADS) {
    largests[simdgroup * HEADS + lane] = state.largest;
    totals[simdgroup * HEADS + lane] = state.total;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Each head has its share of the threads, which join the simdgroups' sums.
  constexpr uint SHARERS = THREADS / HEADS;
  const uint member = (simdgroup * LANES + lane) / SHARERS;
  const uint sharer = (simdgroup * LANES + lane) % SHARERS;
  if (member > last_member || sharer >= value_size) return;
  const SimdgroupWeights<SIMDGROUPS> joined =
      weigh_simdgroups<SIMDGROUPS, HEADS>(largests + member, totals + member);
  const ulong row = ulong(cache_head * group + first_member + member);
  const ulong saved = (row * splits + split) * (value_size + SPLIT_EXTRAS);
  for (uint start = 0; start < WIDTH && start + sharer < value_size; start += SHARERS) {
    const uint column = start + sharer;
    const float sum = weighted_sum<HEADS * PITCH>(joined, sums + member * PITCH + spaced(column));
    if (splits == 1) {
      y[row * value_size + column] = static_cast<T>(sum * inverse_of_total(joined.total));
    } else {
      partial[saved + column] = sum;
    }
  }
  if (splits > 1 && sharer == 0) {
    partial[saved + value_size + SPLIT_LARGEST] = joined.largest;
    partial[saved + value_size + SPLIT_TOTAL] = joined.total;
  }
}
