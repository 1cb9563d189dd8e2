// The encoders hold one block in each vector lane, so a search reads like scalar code for one
// block, and its result depends on neither its neighbours nor the number of lanes.
#pragma once

#include "../cpu/simd/simd.h"

namespace metalq::encoders {

using simd::Floats;
using simd::Ints;
using simd::kLanes;
using simd::multiply_add;
using simd::splat;
using simd::to_floats;
using simd::Words;

constexpr float kInfinity = __builtin_inff();
constexpr float kLargestHalf = 65504;

template <class Vector>
METALQ_INLINE Vector min(Vector a, Vector b) {
  return a < b ? a : b;
}

template <class Vector>
METALQ_INLINE Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

METALQ_INLINE Floats clamp(Floats values, float low, float high) {
  return min(max(values, splat(low)), splat(high));
}

METALQ_INLINE Floats abs(Floats values) {
  return Floats(Ints(values) & 0x7FFFFFFF);
}

// For magnitudes below 2^22, where adding the constant leaves no bits for a fraction.
METALQ_INLINE Floats round(Floats values) {
  return (values + 0x1.8p23f) - 0x1.8p23f;
}

METALQ_INLINE Ints to_ints(Floats values) {
  return __builtin_convertvector(values, Ints);
}

// Zero where the divisor is next to nothing, as it is in a block of zeros.
METALQ_INLINE Floats divide(Floats dividend, Floats divisor) {
  return abs(divisor) > 1e-30f ? dividend / divisor : Floats{};
}

METALQ_INLINE Floats inverse(Floats values) {
  return divide(splat(1.0f), values);
}

// From kValues adjacent floats for each lane, to a vector for each of those values.
template <int kValues>
METALQ_INLINE void transpose(const float* source, Floats* out) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(source);
  for (int i = 0; i < kValues; i += 4) {
    const simd::Quad quad = simd::load_quad(bytes + i * sizeof(float), kValues * sizeof(float));
    for (int j = 0; j < 4; ++j) out[i + j] = Floats(quad[j]);
  }
}

METALQ_INLINE Floats nearest_half(Floats values) {
  return simd::from_float16(simd::to_float16(clamp(values, -kLargestHalf, kLargestHalf)));
}

// The smallest halves are far apart, and a scale rounded down would clip, so those round up.
METALQ_INLINE Floats half_scale(Floats scale) {
  const Floats nudge = scale < 0 ? splat(-0.49f * 0x1p-24f) : splat(0.49f * 0x1p-24f);
  return nearest_half(abs(scale) < 0x1p-20f ? scale + nudge : scale);
}

}  // namespace metalq::encoders
