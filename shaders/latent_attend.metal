// A simdgroup attends to one split of the sequence, for HEADS of a token's queries. A latent is
// both key and value, so one read serves both. A lane takes RUNS runs of it, and a pair of the
// rotary key. Neighbouring simdgroups read the same positions, for other heads.
#include "latent.h"

// A lane's part of a position, or of a query: as it is stored, and in float.
template <typename T, uint RUNS>
struct StoredPart {
  Run<T> latent[RUNS];
  T rotary[2];
};

template <uint RUNS>
struct LatentPart {
  float latent[RUNS * RUN_VALUES];
  float rotary[2];
};

// A lane beyond either width reads its end again.
template <uint RUNS, typename T>
INLINE StoredPart<T, RUNS> read_part(const device T* latent,
                                     const device T* rotary,
                                     uint lane,
                                     constant LatentParams& params) {
  const uint size = uint(params.latents.width), last_pair = uint(params.rotary_keys.width) - 2;
  StoredPart<T, RUNS> part;
  UNROLL for (uint r = 0; r < RUNS; ++r) {
    const uint column = min((r * LANES + lane) * RUN_VALUES, size - RUN_VALUES);
    part.latent[r] = read_run<true>(latent, column, size);
  }
  UNROLL for (uint i = 0; i < 2; ++i) { part.rotary[i] = rotary[min(2 * lane, last_pair) + i]; }
  return part;
}

template <typename T, uint RUNS>
INLINE LatentPart<RUNS> widened(StoredPart<T, RUNS> stored) {
  LatentPart<RUNS> part;
  UNROLL for (uint r = 0; r < RUNS; ++r) { widen(stored.latent[r], part.latent + r * RUN_VALUES); }
  UNROLL for (uint i = 0; i < 2; ++i) { part.rotary[i] = float(stored.rotary[i]); }
  return part;
}

// One head's running softmax. Every lane has the same `largest` and `total`.
template <uint RUNS>
struct LatentSoftmax {
  LatentPart<RUNS> query;
  float sums[RUNS * RUN_VALUES];
  float largest;
  float total;
};

template <uint RUNS>
INLINE float score_of(const thread LatentPart<RUNS>& query, const thread LatentPart<RUNS>& key) {
  float dot = fma(query.rotary[0], key.rotary[0], query.rotary[1] * key.rotary[1]);
  UNROLL for (uint i = 0; i < RUNS * RUN_VALUES; ++i) {
    dot = fma(query.latent[i], key.latent[i], dot);
  }
  return simd_sum(dot);
}

// Makes room for the scores. That is seldom needed, and a loop keeps a compiler from doing it
// anyway in place of a branch.
template <uint RUNS, uint HEADS>
INLINE void raise_for(thread LatentSoftmax<RUNS>* heads, const thread float* scores) {
  while (true) {
    bool has_room = true;
    UNROLL for (uint h = 0; h < HEADS; ++h) {
      if (scores[h] > heads[h].largest + HEADROOM) has_room = false;
    }
    if (has_room) return;
    UNROLL for (uint h = 0; h < HEADS; ++h) {
      const float largest = max(heads[h].largest, scores[h]);
      const float fade = exp2(heads[h].largest - largest);
      heads[h].largest = largest;
      heads[h].total *= fade;
      UNROLL for (uint i = 0; i < RUNS * RUN_VALUES; ++i) { heads[h].sums[i] *= fade; }
    }
  }
}

template <uint RUNS>
INLINE void add_latent(thread LatentSoftmax<RUNS>& head, const thread float* latent, float score) {
  const float weight = exp2(score - head.largest);
  head.total += weight;
  UNROLL for (uint i = 0; i < RUNS * RUN_VALUES; ++i) {
    head.sums[i] = fma(weight, latent[i], head.sums[i]);
  }
}

// DEPTH positions are loaded at once.
template <typename T, uint RUNS, uint HEADS, uint DEPTH, uint SIMDGROUPS>
kernel void latent_attend(const device float* absorbed [[buffer(0)]],
                          const device T* latent_cache [[buffer(1)]],
                          const device T* rotary_cache [[buffer(2)]],
                          const device long* lengths [[buffer(3)]],
                          const device uchar* keep [[buffer(4)]],
                          device float* partial [[buffer(5)]],
                          constant LatentParams& params [[buffer(6)]],
                          uint tile [[threadgroup_position_in_grid]],
                          uint simdgroup [[simdgroup_index_in_threadgroup]],
                          uint lane [[thread_index_in_simdgroup]]) {
  const uint size = uint(params.latents.width), rotary_size = uint(params.rotary_keys.width);
  const uint heads = uint(params.heads), head_tiles = divide_up(heads, HEADS);
  const uint place = tile * SIMDGROUPS + simdgroup;
  const uint first_head = place % head_tiles * HEADS;
  const uint split = place / head_tiles % uint(params.splits);
  const uint token = place / head_tiles / uint(params.splits);
  if (token >= uint(params.latents.count)) return;
  const uint seen = seen_by(token, lengths[0], params);
  const uint oldest = first_seen(keep, token, seen, lane, params);
  const uint share = share_of(seen - oldest, params), start = oldest + split * share;
  if (start >= seen) return;
  const uint end = min(seen, start + share);

  LatentSoftmax<RUNS> states[HEADS];
  UNROLL for (uint h = 0; h < HEADS; ++h) {
    // Spare places repeat the last head.
    const uint query = token * heads + min(first_head + h, heads - 1);
    const device float* own = absorbed + query * ulong(size + rotary_size);
    thread LatentSoftmax<RUNS>& head = states[h];
    head.query = widened(read_part<RUNS>(own, own + size, lane, params));
    if (2 * lane >= rotary_size) head.query.rotary[0] = head.query.rotary[1] = 0.0f;
    UNROLL for (uint i = 0; i < RUNS * RUN_VALUES; ++i) {
      if ((i / RUN_VALUES * LANES + lane) * RUN_VALUES >= size) head.query.latent[i] = 0.0f;
      head.sums[i] = 0.0f;
    }
    head.largest = NO_SCORE;
    head.total = 0.0f;
  }

  const device T* latents = latent_cache + first_slot_of(token, params) * size;
  const device T* rotary_keys = rotary_cache + first_slot_of(token, params) * rotary_size;
  const device uchar* kept = keep + token / uint(params.tokens) * ulong(params.positions);
  for (uint first = start; first < end; first += DEPTH) {
    StoredPart<T, RUNS> stored[DEPTH];
    uchar is_kept[DEPTH];
    UNROLL for (uint p = 0; p < DEPTH; ++p) {
      const uint position = min(first + p, end - 1);
      stored[p] = read_part<RUNS>(latents + position * size, rotary_keys + position * rotary_size,
                                  lane, params);
      is_kept[p] = kept[position];
    }
    UNROLL for (uint p = 0; p < DEPTH; ++p) {
      const LatentPart<RUNS> key = widened(stored[p]);
      float scores[HEADS];
      UNROLL for (uint h = 0; h < HEADS; ++h) { scores[h] = score_of(states[h].query, key); }
      // Padding may hold NaN, which a weight of zero would not hide.
      if (is_kept[p] == 0 || first + p >= end) continue;
      raise_for<RUNS, HEADS>(states, scores);
      UNROLL for (uint h = 0; h < HEADS; ++h) { add_latent(states[h], key.latent, scores[h]); }
    }
  }

  UNROLL for (uint h = 0; h < HEADS; ++h) {
    if (first_head + h >= heads) continue;
    device float* saved = partial + offset_of_split(token * heads + first_head + h, split, params);
    UNROLL for (uint r = 0; r < RUNS; ++r) {
      const uint column = (r * LANES + lane) * RUN_VALUES;
      if (column < size) write_run<true>(saved, column, size, states[h].sums + r * RUN_VALUES);
    }
    if (lane == 0) {
      saved[size + SPLIT_LARGEST] = states[h].largest;
      saved[size + SPLIT_TOTAL] = states[h].total;
    }
  }
}
