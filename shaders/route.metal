// A router's choice: a simdgroup finds one token's top k logits, and weighs them. Each lane holds
// EACH neighbouring logits.
//
// A logit's rank is the count of those that beat it, which needs no chain of k reductions. Only a
// few contenders are counted: the k-th largest of the lanes' own maxima is a floor for the top k.
#include "common.h"

struct RouteParams {
  long experts;
  long top_k;
  long groups;
  long group_size;
  long top_groups;
  long eps;
  long scale;
  long has_expert_scales;
};

// Contenders are compared this many at a time.
constant constexpr uint RANK_STEP = 16;
// Below every logit's key.
constant constexpr uint NO_KEY = 0;
constant constexpr uint SIGN_BIT = 0x80000000u;

// Keys order logits as torch does: NaN is the largest, and the two zeros are equal.
INLINE uint key_of(float logit) {
  const uint bits = as_type<uint>(logit), size = bits & ~SIGN_BIT;
  if (size > 0x7F800000u) return 0xFFFFFFFFu;
  return bits > SIGN_BIT ? ~bits : size | SIGN_BIT;
}

INLINE float logit_of(uint key) {
  return as_type<float>(key >= SIGN_BIT ? key - SIGN_BIT : ~key);
}

// `score` may use the largest logit to stay in range, where a division will cancel the factor.
struct NoScoring {
  enum : uint { SUMS_ALL = false };
  INLINE static float score(float logit, float, bool) { return logit; }
};

struct SoftmaxScoring {
  enum : uint { SUMS_ALL = true };
  INLINE static float score(float logit, float largest, bool) { return exp(logit - largest); }
};

struct SigmoidScoring {
  enum : uint { SUMS_ALL = false };
  INLINE static float score(float logit, float largest, bool is_divided) {
    const float shift = is_divided && largest < 0.0f ? largest : 0.0f;
    return 1.0f / (exp(shift) + exp(shift - logit));
  }
};

// Experts outside the best groups drop to minus infinity. A lane scores a group by its best, or by
// the sum of its best two.
template <uint EACH, bool SUMS_TWO>
INLINE void keep_best_groups(thread uint* keys,
                             threadgroup uint* all_keys,
                             threadgroup uint* group_keys,
                             constant RouteParams& params,
                             uint lane) {
  const uint groups = uint(params.groups), size = uint(params.group_size);
  UNROLL for (uint i = 0; i < EACH; ++i) { all_keys[lane * EACH + i] = keys[i]; }
  simdgroup_barrier(mem_flags::mem_threadgroup);
  uint best = NO_KEY, second = NO_KEY;
  for (uint i = 0; i < size; ++i) {
    const uint key = all_keys[min(lane, groups - 1) * size + i];
    second = max(second, min(best, key));
    best = max(best, key);
  }
  const uint own = SUMS_TWO ? key_of(logit_of(best) + logit_of(second)) : best;
  group_keys[lane] = own;
  simdgroup_barrier(mem_flags::mem_threadgroup);
  uint rank = 0;
  for (uint other = 0; other < groups; ++other) {
    rank += group_keys[other] > (other < lane ? own - 1 : own) ? 1 : 0;
  }
  all_keys[lane] = rank;
  simdgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (uint i = 0; i < EACH; ++i) {
    const uint group = min((lane * EACH + i) / size, groups - 1);
    if (keys[i] != NO_KEY && all_keys[group] >= uint(params.top_groups))
      keys[i] = key_of(-INFINITY);
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
}

// If it is BIASED, the keys are those of each score plus its bias, and not of the logits.
template <typename Scoring,
          bool NORMALIZE,
          bool BIASED,
          typename T,
          typename Bias,
          typename Scale,
          typename Out,
          uint EACH>
kernel void route(const device T* logits [[buffer(0)]],
                  device long* ids [[buffer(1)]],
                  const device Bias* bias [[buffer(2)]],
                  const device Scale* expert_scales [[buffer(3)]],
                  device Out* weights [[buffer(4)]],
                  constant RouteParams& params [[buffer(5)]],
                  uint token [[threadgroup_position_in_grid]],
                  uint lane [[thread_index_in_simdgroup]]) {
  threadgroup uint maxima[LANES];
  threadgroup uint contender_keys[LANES * EACH + RANK_STEP];
  threadgroup ushort contender_ids[LANES * EACH];
  threadgroup float scores[LANES * EACH];
  threadgroup float expert_scores[BIASED ? LANES * EACH : 1];
  threadgroup float factors[LANES * EACH];
  const uint experts = uint(params.experts), top_k = uint(params.top_k);
  const bool has_scales = params.has_expert_scales != 0;

  // A softmax sums over every expert, even those of a group that is ruled out.
  uint keys[EACH], ungrouped[EACH];
  UNROLL for (uint i = 0; i < EACH; ++i) {
    const uint expert = lane * EACH + i;
    const uint read = min(expert, experts - 1);
    float merit = float(logits[token * ulong(experts) + read]);
    const float factor = float(expert_scales[has_scales ? read : 0]);
    if (BIASED) {
      const float score = Scoring::score(merit, 0.0f, false);
      expert_scores[expert] = score;
      merit = score + float(bias[read]);
    }
    factors[expert] = has_scales ? factor : 1.0f;
    keys[i] = ungrouped[i] = expert < experts ? key_of(merit) : NO_KEY;
  }
  if ((BIASED || Scoring::SUMS_ALL) && params.top_groups < params.groups) {
    keep_best_groups<EACH, BIASED>(keys, contender_keys, maxima, params, lane);
  }
  uint own_largest = NO_KEY;
  UNROLL for (uint i = 0; i < EACH; ++i) { own_largest = max(own_largest, keys[i]); }
  maxima[lane] = own_largest;
  simdgroup_barrier(mem_flags::mem_threadgroup);

  uint largest_key = NO_KEY, as_large = 0;
  UNROLL for (uint other = 0; other < LANES; ++other) {
    largest_key = max(largest_key, maxima[other]);
    as_large += maxima[other] >= own_largest ? 1 : 0;
  }
  const float largest = logit_of(largest_key);
  // If fewer than k lanes hold a logit, every logit contends.
  uint floor_key = max(as_large >= top_k ? own_largest : NO_KEY, NO_KEY + 1);
  UNROLL for (uint distance = 1; distance < LANES; distance *= 2) {
    floor_key = max(floor_key, simd_shuffle_xor(floor_key, ushort(distance)));
  }

  // The contenders are listed in the order of their ids.
  uint count = 0, place = 0;
  UNROLL for (uint i = 0; i < EACH; ++i) { count += keys[i] >= floor_key ? 1 : 0; }
  UNROLL for (uint distance = 1; distance < LANES; distance *= 2) {
    const uint others = simd_shuffle_xor(count, ushort(distance));
    place += (lane & distance) != 0 ? others : 0;
    count += others;
  }
  float total = 0.0f;
  UNROLL for (uint i = 0; i < EACH; ++i) {
    if (keys[i] >= floor_key) {
      contender_keys[place] = keys[i];
      contender_ids[place++] = ushort(lane * EACH + i);
    }
    if (Scoring::SUMS_ALL && !NORMALIZE) {
      const float score = Scoring::score(logit_of(ungrouped[i]), largest, true);
      total += keys[i] != NO_KEY ? score : 0.0f;
    }
  }
  if (lane < RANK_STEP) contender_keys[count + lane] = NO_KEY;
  simdgroup_barrier(mem_flags::mem_threadgroup);

  for (uint own = lane; own < count; own += LANES) {
    const uint key = contender_keys[own];
    const uint expert = contender_ids[own];
    const float score =
        BIASED ? expert_scores[expert] : Scoring::score(logit_of(key), largest, NORMALIZE);
    uint rank = 0;
    for (uint first = 0; first < count; first += RANK_STEP) {
      UNROLL for (uint i = 0; i < RANK_STEP; ++i) {
        // An earlier contender wins a tie.
        rank += contender_keys[first + i] > (first + i < own ? key - 1 : key) ? 1 : 0;
      }
    }
    if (rank < top_k) {
      ids[token * ulong(top_k) + rank] = long(expert);
      scores[rank] = score * factors[expert];
      if (NORMALIZE) total += score;
    }
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);

  total = NORMALIZE || Scoring::SUMS_ALL ? simd_sum(total) : 1.0f;
  if (BIASED && NORMALIZE) total += float_param(params.eps);
  for (uint rank = lane; rank < top_k; rank += LANES) {
    const float weight = scores[rank] / total * float_param(params.scale);
    weights[token * ulong(top_k) + rank] = static_cast<Out>(weight);
  }
}
