// What the attention kernels share. Each attends to one split of the sequence with a running
// softmax, and leaves its weighted values for a merge.
#include "common.h"

// Scores are kept multiplied by this, since a GPU's own exponential has the base 2.
constant constexpr float LOG2_E = 1.44269504f;
// After a split's weighted values come its largest score, the sum of its weights, and padding.
enum : uint { SPLIT_LARGEST, SPLIT_TOTAL, SPLIT_EXTRAS = RUN_VALUES };
// Below any score, but finite, so that a split which sees nothing has weights of zero.
constant constexpr float NO_SCORE = -3e38f;
// Fading the sums is slow, so a query's scores may rise by this before that is done again.
constant constexpr float HEADROOM = 8.0f;

// A query that sees nothing gives zeros.
INLINE float inverse_of_total(float total) {
  return total == 0.0f ? 0.0f : 1.0f / total;
}

// A fast tanh gives NaN for large arguments. The quotient loses digits near zero, where a series
// takes over.
INLINE float soft_capped(float score, float cap) {
  const float x = score * (1.0f / cap);
  const float square = x * x;
  const float series =
      fma(square, fma(square, fma(square, -17.0f / 315, 2.0f / 15), -1.0f / 3), 1.0f);
  return square < 0.04f ? score * series : cap * (1.0f - 2.0f / (1.0f + exp2(2.0f * LOG2_E * x)));
}

// Lane l has its part of head h's dot product in place h ^ (l % HEADS), so each exchange halves the
// places with no choosing between registers. It gets its own head's, summed over HEADS lanes.
template <uint HEADS>
INLINE float own_heads_dot(thread float* dots) {
  UNROLL for (uint distance = HEADS / 2; distance > 0; distance /= 2) {
    UNROLL for (uint h = 0; h < HEADS / 2; ++h) {
      if (h < distance) dots[h] += simd_shuffle_xor(dots[h + distance], ushort(distance));
    }
  }
  return dots[0];
}

// Over the lanes whose numbers differ only in the bits from FIRST up to, but not including, END.
template <uint FIRST, uint END>
INLINE float sum_across(float value) {
  UNROLL for (uint distance = FIRST; distance < END; distance *= 2) {
    value += simd_shuffle_xor(value, ushort(distance));
  }
  return value;
}

template <uint FIRST, uint END>
INLINE float max_across(float value) {
  UNROLL for (uint distance = FIRST; distance < END; distance *= 2) {
    value = max(value, simd_shuffle_xor(value, ushort(distance)));
  }
  return value;
}

// What joins the simdgroups' sums for one head.
template <uint SIMDGROUPS>
struct SimdgroupWeights {
  float fades[SIMDGROUPS];
  float largest;
  float total;
};

// One simdgroup's figure lies STRIDE floats from the next one's.
template <uint SIMDGROUPS, uint STRIDE>
INLINE SimdgroupWeights<SIMDGROUPS> weigh_simdgroups(const threadgroup float* largests,
                                                     const threadgroup float* totals) {
  SimdgroupWeights<SIMDGROUPS> weights;
  weights.largest = NO_SCORE;
  UNROLL for (uint s = 0; s < SIMDGROUPS; ++s) {
    weights.largest = max(weights.largest, largests[s * STRIDE]);
  }
  weights.total = 0.0f;
  UNROLL for (uint s = 0; s < SIMDGROUPS; ++s) {
    weights.fades[s] = exp2(largests[s * STRIDE] - weights.largest);
    weights.total = fma(weights.fades[s], totals[s * STRIDE], weights.total);
  }
  return weights;
}

template <uint STRIDE, uint SIMDGROUPS>
INLINE float weighted_sum(const thread SimdgroupWeights<SIMDGROUPS>& weights,
                          const threadgroup float* sums) {
  float sum = 0.0f;
  UNROLL for (uint s = 0; s < SIMDGROUPS; ++s) {
    sum = fma(weights.fades[s], sums[s * STRIDE], sum);
  }
  return sum;
}
