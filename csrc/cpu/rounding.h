// Rounds runs of activations to int8. The loops are plain because compilers vectorise them well.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "decoder.h"

namespace metalq {

constexpr int kLargestActivation = 127;

// The sum of this and a small integer has no room for a fraction, and that integer in its low bits.
constexpr float kNoFraction = 0x1.8p23f;
constexpr int32_t kNoFractionBits = 0x4B400000;

// Whether half a group's products fit sixteen bits, once this shift of the codes has cancelled.
constexpr bool have_short_sums(int code_shift, int groups) {
  return simd::kHasShortSums &&
         code_shift * kLargestActivation * (kRunValues / groups / 2) <= INT16_MAX;
}

template <int kGroups>
struct RoundedRun {
  int8_t codes[kRunValues];
  float scale;  // NaN if any value was NaN or infinite
  // For each group of weights: the sum of the codes that meet it, which its offset multiplies, and
  // the start of its dot product, which cancels a shift of the weights' codes. Where they
  // have_short_sums, that is two starts of sixteen bits.
  float sum[kGroups];
  int32_t start[kGroups];
};

// Compared as integers, NaN ranks above every number, where a float maximum would lose it.
METALQ_INLINE float largest_magnitude(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, simd::load<int32_t>(values + i) & 0x7FFFFFFF);
  }
  return simd::load<float>(&largest);
}

struct Division {
  uint32_t beyond;    // a bit for each value of a run whose magnitude exceeds a limit
  float peak_within;  // of the others
};

METALQ_INLINE Division divide_at(float limit, const float* values) {
  const int32_t limit_bits = simd::load<int32_t>(&limit);
  uint32_t beyond = 0;
  int32_t largest = 0;
  for (int i = 0; i < kRunValues; ++i) {
    const int32_t magnitude = simd::load<int32_t>(values + i) & 0x7FFFFFFF;
    const int32_t is_beyond = -(magnitude > limit_bits);
    beyond |= (is_beyond & 1u) << i;
    largest = std::max(largest, magnitude & ~is_beyond);
  }
  return {beyond, simd::load<float>(&largest)};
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

  template <class Value>
  METALQ_INLINE Value operator()(Value value) const {
    return value * boost_ * inverse_;
  }

 private:
  float boost_;  // or a tiny peak's inverse would overflow
  float inverse_;
};

// Rounds 32 values, for weights whose codes were raised by `code_shift`. The largest to be kept is
// `peak`, and any beyond it become zeros.
template <int kGroups>
METALQ_INLINE void round_run(const float* __restrict values,
                             float peak,
                             int code_shift,
                             RoundedRun<kGroups>& __restrict run) {
  if (peak == 0 || !(peak <= std::numeric_limits<float>::max())) {
    run = {};
    run.scale = peak - peak;
    return;
  }
  const Stretch stretch(peak);
  run.scale = peak * (1.0f / kLargestActivation);
  int32_t codes[kRunValues];
  for (int i = 0; i < kRunValues; ++i) {
    const int32_t kept = simd::load<int32_t>(values + i) & -(std::abs(values[i]) <= peak);
    codes[i] = nearest_integer(stretch(simd::load<float>(&kept)));
    run.codes[i] = static_cast<int8_t>(codes[i]);
  }

  constexpr int kGroupValues = kRunValues / kGroups;
  using Four = int32_t __attribute__((vector_size(16)));
  for (int group = 0; group < kGroups; ++group) {
    Four sums{};
    for (int i = 0; i < kGroupValues; i += 4)
      sums += simd::load<Four>(codes + group * kGroupValues + i);
    const int32_t low = sums[0] + sums[1], high = sums[2] + sums[3];
    run.sum[group] = static_cast<float>(low + high);
    run.start[group] = have_short_sums(code_shift, kGroups)
                           ? uint16_t(-code_shift * low) | uint32_t(-code_shift * high) << 16
                           : -code_shift * (low + high);
  }
}

}  // namespace metalq
