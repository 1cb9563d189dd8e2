// Rounds runs of activations to int8. The loops are plain because compilers vectorise them well.
#pragma once

#include <algorithm>
#include <limits>

#include "decoder.h"

namespace metalq {

constexpr int kLargestActivation = 127;

// The sum of this and a small integer has no room for a fraction, and that integer in its low bits.
constexpr float kNoFraction = 0x1.8p23f;
constexpr int32_t kNoFractionBits = 0x4B400000;

// A dot product that starts from those bits ends as a float, which saves converting it.
constexpr bool kDotsAreFloats = simd::kShortSighted;

template <int kGroups>
struct RoundedRun {
  int8_t codes[kRunValues];
  float scale;  // NaN if any value was NaN or infinite
  // For each group of weights: the sum of the codes that meet it, which its offset multiplies, and
  // the start of its dot product, which cancels a shift of the weights' codes.
  float sum[kGroups];
  int32_t start[kGroups];
};

// Compared as integers, NaN ranks above every number, where a float maximum would lose it.
METALQ_INLINE float largest_magnitude(const float* values) {
  int32_t largest = 0;
  for (int i = 0; i < kRunValues; ++i) {
    largest = std::max(largest, simd::load<int32_t>(values + i) & 0x7FFFFFFF);
  }
  return simd::load<float>(&largest);
}

METALQ_INLINE int32_t nearest_integer(float value) {
  const float sum = value + kNoFraction;
  return simd::load<int32_t>(&sum) - kNoFractionBits;
}

// Maps a run's values onto the range of the codes.
class Stretch {
 public:
  METALQ_INLINE explicit Stretch(float peak)
      : boost_(peak < 0x1p-64f ? 0x1p64f : 1.0f), inverse_(kLargestActivation / (peak * boost_)) {}

  METALQ_INLINE float operator()(float value) const { return value * boost_ * inverse_; }

 private:
  float boost_;  // or a tiny peak's inverse would overflow
  float inverse_;
};

// Rounds 32 values, the largest of which is `peak`, for weights whose codes were raised by
// `code_shift`. Returns the sum of the squares of the rounded values.
template <int kGroups>
double round_run(const float* __restrict values,
                 float peak,
                 int code_shift,
                 RoundedRun<kGroups>& __restrict run) {
  constexpr int32_t kStart = kDotsAreFloats ? kNoFractionBits : 0;
  if (peak == 0 || !(peak <= std::numeric_limits<float>::max())) {
    run = {};
    std::fill_n(run.start, kGroups, kStart);
    run.scale = peak - peak;
    return run.scale;
  }
  const Stretch stretch(peak);
  run.scale = peak * (1.0f / kLargestActivation);

  constexpr int kGroupValues = kRunValues / kGroups;
  int32_t squares = 0;
  for (int group = 0; group < kGroups; ++group) {
    int32_t sum = 0;
    for (int i = group * kGroupValues; i < (group + 1) * kGroupValues; ++i) {
      const int16_t code = static_cast<int16_t>(nearest_integer(stretch(values[i])));
      run.codes[i] = static_cast<int8_t>(code);
      sum += code;
      squares += code * code;
    }
    run.sum[group] = static_cast<float>(sum);
    run.start[group] = kStart - code_shift * sum;
  }
  return double{run.scale} * run.scale * squares;
}

}  // namespace metalq
