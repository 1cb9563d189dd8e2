// Rounds runs of activations to int8. The loops are plain because compilers vectorise them well.
#pragma once

#include <algorithm>
#include <limits>

#include "decoder.h"

namespace metalq {

constexpr int kLargestActivation = 127;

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

// Adding 1.5 * 2^23 leaves no room for a fraction, and the integer in the low bits.
METALQ_INLINE int32_t nearest_integer(float value) {
  constexpr float kNoFraction = 0x1.8p23f;
  const float sum = value + kNoFraction;
  return simd::load<int32_t>(&sum) - simd::load<int32_t>(&kNoFraction);
}

// Rounds 32 values for weights whose codes were raised by `code_shift`. Writes what rounding lost,
// in units of the scale, to `remainders`, and returns the sum of the squares of the rounded values.
template <int kGroups>
double round_run(const float* __restrict values,
                 int code_shift,
                 RoundedRun<kGroups>& __restrict run,
                 float* __restrict remainders) {
  const float peak = largest_magnitude(values);
  if (peak == 0 || !(peak <= std::numeric_limits<float>::max())) {
    run = {};
    run.scale = peak - peak;
    std::fill_n(remainders, kRunValues, 0.0f);
    return run.scale;
  }
  const float boost = peak < 0x1p-64f ? 0x1p64f : 1.0f;  // or a tiny peak's inverse would overflow
  const float inverse = kLargestActivation / (peak * boost);
  run.scale = peak * (1.0f / kLargestActivation);

  constexpr int kGroupValues = kRunValues / kGroups;
  int32_t squares = 0;
  for (int group = 0; group < kGroups; ++group) {
    int32_t sum = 0;
    for (int i = group * kGroupValues; i < (group + 1) * kGroupValues; ++i) {
      const float scaled = values[i] * boost * inverse;
      const int32_t code = nearest_integer(scaled);
      run.codes[i] = static_cast<int8_t>(code);
      remainders[i] = scaled - static_cast<float>(code);
      sum += code;
      squares += code * code;
    }
    run.sum[group] = static_cast<float>(sum);
    run.start[group] = -code_shift * sum;
  }
  return double{run.scale} * run.scale * squares;
}

}  // namespace metalq
