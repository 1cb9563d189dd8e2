// Attention straight from the codes, with an online softmax. A threadgroup takes one split of the
// sequence for HEADS heads of one token, CHUNK positions at a time. In the softmax and in the
// result, each thread serves head thread_index % HEADS.
#include "kv_chunk.h"

// The largest, or the sum, over the threads of each head. The last call's `room` must be read out.
template <bool IS_MAX, uint HEADS, uint SIMDGROUPS>
INLINE float over_head(float value, threadgroup float* room, uint simdgroup, uint lane) {
  UNROLL for (uint mask = HEADS; mask < LANES; mask *= 2) {
    const float other = simd_shuffle_xor(value, ushort(mask));
    value = IS_MAX ? max(value, other) : value + other;
  }
  if (lane < HEADS) room[simdgroup * HEADS + lane] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  value = room[lane % HEADS];
  UNROLL for (uint s = 1; s < SIMDGROUPS; ++s) {
    const float other = room[s * HEADS + lane % HEADS];
    value = IS_MAX ? max(value, other) : value + other;
  }
  return value;
}

// A fast tanh gives NaN for large arguments. This one loses digits near zero, so a series serves.
INLINE float soft_capped(float score, float cap) {
  const float x = score / cap;
  const float square = x * x;
  const float series =
      fma(square, fma(square, fma(square, -17.0f / 315, 2.0f / 15), -1.0f / 3), 1.0f);
  return square < 0.04f ? score * series : cap * (1.0f - 2.0f / (1.0f + exp(2.0f * x)));
}

template <typename KeyCodes,
          typename ValueCodes,
          uint SIZE,
          bool PER_COORDINATE,
          uint HEADS,
          uint SIMDGROUPS,
          uint CHUNK>
kernel void kv_attend(const device uchar* key_codes [[buffer(0)]],
                      const device uchar* value_codes [[buffer(1)]],
                      const device float* scales [[buffer(2)]],
                      const device long* length [[buffer(3)]],
                      const device float* centroids [[buffer(4)]],
                      const device float* rotated [[buffer(5)]],
                      device float* partial [[buffer(6)]],
                      constant AttentionParams& params [[buffer(7)]],
                      uint tile [[threadgroup_position_in_grid]],
                      uint simdgroup [[simdgroup_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  constexpr uint THREADS = SIMDGROUPS * LANES;
  constexpr uint OWN_SUMS = (SIZE * HEADS + THREADS - 1) / THREADS;
  using Table = Centroids<SIZE, PER_COORDINATE>;
  using Chunk = CacheChunk<Table, SIZE, HEADS, THREADS>;
  using Team = typename Chunk::Team;
  static_assert(CHUNK % Team::BATCH == 0 && CHUNK % THREADS == 0, "a chunk is whole rounds");
  threadgroup float table[Table::FLOATS];
  threadgroup float weights[(CHUNK > SIMDGROUPS * SIZE ? CHUNK : SIMDGROUPS * SIZE) * HEADS];
  threadgroup float chunk_scales[2 * CHUNK];
  threadgroup float room[SIMDGROUPS * HEADS];
  const uint thread_index = simdgroup * LANES + lane;
  Table::template stage<THREADS>(table, centroids, thread_index);

  // Threadgroups that read the same codes are neighbours, so all but the first find them in cache.
  const uint tokens = uint(params.queries.inner_size);
  const uint splits = uint(params.splits);
  const uint group = uint(params.queries.middle_size) / uint(params.key_heads);
  const uint head_tiles = divide_up(group, HEADS);
  const uint first_head = tile % head_tiles * HEADS;
  const uint token = tile / head_tiles % tokens;
  const uint split = tile / head_tiles / tokens % splits;
  const uint key_head = tile / head_tiles / tokens / splits;
  const ulong first_row = (key_head * group + first_head) * ulong(tokens) + token;
  const Queries<SIZE> queries = {rotated + first_row * (SIZE + QUERY_EXTRAS), tokens,
                                 group - 1 - first_head};
  const float softcap = float_param(params.softcap);

  // The splits share what the cache holds now, not its capacity.
  const uint capacity = uint(params.capacity);
  const uint window = uint(params.window);
  const uint seen_end = is_lost(length[0], params) ? 0 : uint(length[0]) - tokens + token + 1;
  const uint seen_start = window != 0 && seen_end > window ? seen_end - window : 0;
  const uint share = divide_up(seen_end - seen_start, splits * Team::BATCH) * Team::BATCH;
  uint position = seen_start + split * share;
  const uint end = min(seen_end, position + share);

  float largest = NO_SCORE;
  float total = 0.0f;
  float sums[OWN_SUMS];
  UNROLL for (uint k = 0; k < OWN_SUMS; ++k) { sums[k] = 0.0f; }
  while (position < end) {
    const uint count = min(min(CHUNK, end - position), capacity - position % capacity);
    const uint entries = divide_up(count, Team::BATCH) * Team::BATCH * HEADS;
    const ulong slot = key_head * ulong(capacity) + position % capacity;
    position += count;

    UNROLL for (uint k = 0; k < 2 * CHUNK / THREADS; ++k) {
      const uint i = k * THREADS + thread_index;
      chunk_scales[i] = i < 2 * count ? scales[2 * slot + i] : float(i % 2) - 1.0f;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    Chunk::template score<KeyCodes>(key_codes + slot * (SIZE * KeyCodes::BITS / 8), count, queries,
                                    table, weights, thread_index);
    const device uchar* values = value_codes + slot * (SIZE * ValueCodes::BITS / 8);
    typename ValueCodes::Words first_values[Team::AHEAD];
    Team::fetch(first_values, values, 0, count, thread_index);
    const device float* query = query_of(queries, lane % HEADS);
    const float mean_score = query[SIZE + QUERY_MEAN_SCORE];
    const float query_sum = query[SIZE + QUERY_SUM];
    const Lift lift = lift_of<SIZE>(query);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const float before = largest;
    for (uint i = thread_index; i < entries; i += THREADS) {
      const float key_scale = chunk_scales[i / HEADS * 2];
      float score = fma(KeyCodes::dot(weights[i], lift, query_sum), key_scale, mean_score);
      if (softcap != 0.0f) score = soft_capped(score, softcap);
      score = key_scale < 0.0f ? -INFINITY : score;
      weights[i] = score;
      largest = max(largest, score);
    }
    largest = over_head<true, HEADS, SIMDGROUPS>(largest, room, simdgroup, lane);
    const float fade = exp(before - largest);
    total *= fade;
    for (uint i = thread_index; i < entries; i += THREADS) {
      const float weight = exp(weights[i] - largest);
      total += weight;
      weights[i] = weight * chunk_scales[i / HEADS * 2 + 1];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    Chunk::template weigh<ValueCodes>(values, count, first_values, table, weights, thread_index);
    UNROLL for (uint k = 0; k < OWN_SUMS; ++k) {
      const uint i = min(k * THREADS + thread_index, SIZE * HEADS - 1);
      sums[k] *= fade;
      UNROLL for (uint s = 0; s < SIMDGROUPS; ++s) { sums[k] += weights[s * SIZE * HEADS + i]; }
    }
  }

  total = over_head<false, HEADS, SIMDGROUPS>(total, room, simdgroup, lane);
  if (first_head + lane % HEADS >= group) return;
  const ulong row = first_row + lane % HEADS * ulong(tokens);
  device float* out = partial + (row * splits + split) * (SIZE + SPLIT_EXTRAS);
  UNROLL for (uint k = 0; k < OWN_SUMS; ++k) {
    const uint coordinate = (k * THREADS + thread_index) / HEADS;
    if (coordinate < SIZE) out[coordinate] = sums[k];
  }
  if (thread_index < HEADS) {
    out[SIZE] = largest;
    out[SIZE + 1] = total;
  }
}
