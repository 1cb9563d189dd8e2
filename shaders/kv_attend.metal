// A threadgroup attends to one split of the packed cache, for HEADS queries of one token that share
// a key head. It rotates those queries itself, while its first codes are on their way.
#include "kv_rotation.h"
#include "kv_team.h"

constant constexpr uint NOWHERE = ~0u;
// As in _ops/attention.py.
constant constexpr uint LEAST_SHARE = 64;

// A head's ring of scales, which are negative at padding.
struct Scaled {
  const device float* scales;
  uint capacity;

  INLINE static bool is_padding(Scaled ring, uint position) {
    return ring.scales[2 * (position % ring.capacity)] < 0.0f;
  }
};

template <typename T,
          typename KeyCodes,
          typename ValueCodes,
          uint SIZE,
          bool PER_COORDINATE,
          uint TEAM,
          uint HEADS,
          uint DEPTH,
          uint SIMDGROUPS>
kernel void kv_attend(const device uchar* key_codes [[buffer(0)]],
                      const device uchar* value_codes [[buffer(1)]],
                      const device float* scales [[buffer(2)]],
                      const device long* length [[buffer(3)]],
                      const device float* rotation [[buffer(4)]],
                      const device float* centroids [[buffer(5)]],
                      const device float* key_mean [[buffer(6)]],
                      const device float* key_gain [[buffer(7)]],
                      const device T* queries [[buffer(8)]],
                      device float* partial [[buffer(9)]],
                      constant AttentionParams& params [[buffer(10)]],
                      uint tile [[threadgroup_position_in_grid]],
                      uint simdgroup [[simdgroup_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  using Table = Centroids<SIZE, PER_COORDINATE>;
  using Softmax = PackedSoftmax<KeyCodes, ValueCodes, Table, SIZE, TEAM, HEADS, DEPTH>;
  using Own = Pairs<SIZE>;
  using Rotate = Rotation<SIZE, HEADS, SIMDGROUPS>;
  constexpr uint THREADS = SIMDGROUPS * LANES;
  constexpr uint RUNS = Softmax::RUNS;
  constexpr uint WIDTH = TEAM * RUNS * RUN_VALUES;
  constexpr uint SIMD_POSITIONS = LANES / TEAM * DEPTH;
  static_assert(Rotate::ROOM_FLOATS <= SIMDGROUPS * HEADS * WIDTH, "it borrows the sums' memory");
  threadgroup float staged[Table::FLOATS];
  threadgroup uint4 query_words[HEADS * WIDTH / 4];
  threadgroup float mean_scores[HEADS];
  threadgroup float query_sums[HEADS];
  threadgroup float query_peaks[HEADS];
  // Where each head's result goes, or NOWHERE. This frees registers for the loop.
  threadgroup uint destinations[HEADS];
  threadgroup uint4 boards[THREADS / 4];
  threadgroup uint4 sum_words[SIMDGROUPS * HEADS * WIDTH / 4];
  threadgroup float largests[SIMDGROUPS * HEADS];
  threadgroup float totals[SIMDGROUPS * HEADS];
  threadgroup float* sums = reinterpret_cast<threadgroup float*>(sum_words);
  const Table table = {centroids, staged};
  const uint thread_index = simdgroup * LANES + lane;

  // Threadgroups that read the same codes are neighbours, so all but the first find them in cache.
  const long held = length[0];
  const uint tokens = uint(params.queries.inner_size);
  const uint group = uint(params.queries.middle_size) / uint(params.key_heads);
  const uint head_tiles = divide_up(group, HEADS);
  const uint first_member = tile % head_tiles * HEADS;
  const uint token = tile / head_tiles % tokens;
  const uint cache_split = tile / (head_tiles * tokens);
  const uint splits = uint(params.splits);
  const uint split = cache_split % splits;
  const uint cache_head = cache_split / splits;
  // Spare places repeat the last head.
  const uint last_member = min(HEADS, group - first_member) - 1;
  const uint row =
      (cache_head * group + first_member + min(simdgroup, last_member)) * tokens + token;

  float query[Own::COUNT];
  float mean_score = 0.0f;
  UNROLL for (uint i = 0; i < Own::COUNT; ++i) { query[i] = 0.0f; }
  if (simdgroup < HEADS) {
    const ulong channel = cache_head * ulong(SIZE);
    mean_score =
        read_query<Rotate>(query, queries + offset_of_row(row, params.queries), key_mean + channel,
                           key_gain + channel, rotation, float_param(params.scale) * LOG2_E, lane);
  }

  const ulong first_slot = cache_head * ulong(params.capacity);
  const PackedHead head = {key_codes + first_slot * (SIZE * KeyCodes::BITS / 8),
                           value_codes + first_slot * (SIZE * ValueCodes::BITS / 8),
                           scales + 2 * first_slot};
  const uint end = seen_end(held, token, params);
  const uint capacity = uint(params.capacity);
  uint oldest = oldest_seen(end, params);
  if (params.skips_padding != 0) {
    oldest = after_padding(Scaled{head.scales, capacity}, oldest, end, lane);
  }
  const Share share = share_of<SIMD_POSITIONS, LEAST_SHARE>(oldest, end, split, splits, capacity);
  uint first = simdgroup * SIMD_POSITIONS;
  typename Softmax::Keys keys;
  typename Softmax::Values next_values;
  if (first < share.count) Softmax::load(keys, next_values, head, share, first, lane, params);

  // The last simdgroups may have no query to rotate.
  Table::template stage<THREADS>(table, THREADS - 1 - thread_index);
  Rotate::mix(query, rotation, sums, simdgroup, lane);
  if (simdgroup < HEADS) {
    float sum = 0.0f;
    float peak = 0.0f;
    UNROLL for (uint i = 0; i < Own::COUNT; ++i) {
      sum += query[i];
      peak = max(peak, fabs(query[i]));
    }
    sum = simd_sum(sum);
    peak = simd_max(peak);
    mean_score = simd_sum(mean_score);
    const Lift lift = choose_lift<false, 1>(&peak);
    threadgroup float* staged_query =
        reinterpret_cast<threadgroup float*>(query_words) + simdgroup * WIDTH;
    UNROLL for (uint i = 0; i < WIDTH / LANES; ++i) {
      const uint coordinate = Own::coordinate(i, lane);
      const float value = i < Own::COUNT ? query[i % Own::COUNT] : 0.0f;
      staged_query[coordinate] = value * KeyCodes::query_gain(lift, coordinate);
    }
    if (lane == 0) {
      mean_scores[simdgroup] = mean_score;
      query_sums[simdgroup] = sum;
      query_peaks[simdgroup] = peak;
      destinations[simdgroup] = simdgroup > last_member ? NOWHERE : row * splits + split;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const uint own_member = lane % HEADS;
  const uint own_word = lane % TEAM * 2;
  const float peak = query_peaks[own_member];
  Softmax state;
  state.mean_score = mean_scores[own_member];
  state.query_sum = query_sums[own_member];
  state.lift = choose_lift<false, 1>(&peak);
  state.largest = NO_SCORE;
  state.total = 0.0f;
  UNROLL for (uint h = 0; h < HEADS; ++h) {
    UNROLL for (uint r = 0; r < RUNS; ++r) {
      read_staged(query_words + (h ^ own_member) * (WIDTH / 4) + r * TEAM * 2 + own_word,
                  state.queries[h] + r * RUN_VALUES);
    }
    UNROLL for (uint i = 0; i < Softmax::VALUES; ++i) { state.sums[h][i] = 0.0f; }
  }

  const float softcap = float_param(params.softcap) * LOG2_E;
  while (first < share.count) {
    const bool is_hidden = first + Softmax::own_position(lane) >= share.count || keys.scale < 0.0f;
    const typename Softmax::Values values = next_values;
    float score = Softmax::score_of(state, keys, table, lane);
    // The next round's keys take the registers of this one's.
    first += SIMDGROUPS * SIMD_POSITIONS;
    Softmax::load(keys, next_values, head, share, first, lane, params);
    if (softcap != 0.0f) score = soft_capped(score, softcap);
    threadgroup uint4* board = boards + unhoisted(thread_index / TEAM, first) * (TEAM / 4);
    Softmax::mix(state, values, is_hidden ? -INFINITY : score, table, board, lane);
  }

  Softmax::join_teams(state);
  if (lane < TEAM) {
    UNROLL for (uint h = 0; h < HEADS; ++h) {
      UNROLL for (uint r = 0; r < RUNS; ++r) {
        write_staged(sum_words + (simdgroup * HEADS + h) * (WIDTH / 4) + r * TEAM * 2 + own_word,
                     state.sums[h] + r * RUN_VALUES);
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
  const uint member = thread_index / SHARERS;
  if (destinations[member] == NOWHERE) return;
  const SimdgroupWeights<SIMDGROUPS> joined =
      weigh_simdgroups<SIMDGROUPS, HEADS>(largests + member, totals + member);
  device float* out = partial + destinations[member] * ulong(SIZE + SPLIT_EXTRAS);
  NO_UNROLL for (uint column = thread_index % SHARERS; column < SIZE; column += SHARERS) {
    out[column] = weighted_sum<HEADS * WIDTH>(joined, sums + member * WIDTH + column);
  }
  if (thread_index % SHARERS == 0) {
    out[SIZE + SPLIT_LARGEST] = joined.largest;
    out[SIZE + SPLIT_TOTAL] = joined.total;
  }
}
