// Reductions across lanes, and the functions of a softmax to float32's own precision.
#pragma once

#include <algorithm>

#include "../gate.h"
#include "packed_cache.h"

namespace metalq::kv {

using simd::multiply_add;
using simd::splat;

// Passes over a NaN in `candidate`.
METALQ_INLINE Floats larger(Floats largest, Floats candidate) {
  return candidate > largest ? candidate : largest;
}

METALQ_INLINE float largest_lane(Floats values) {
  float largest = values[0];
  UNROLL for (int lane = 1; lane < kLanes; ++lane)
    largest = std::max(largest, values[lane]);
  return largest;
}

METALQ_INLINE float sum_of_lanes(Floats values) {
  float sum = 0;
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    sum += values[lane];
  return sum;
}

// Lane i is the sum of the lanes of vectors[i].
METALQ_INLINE Floats sum_of_each(const Floats* vectors) {
  const auto four_lanes = [&](int first) {
    const simd::Quad quad =
        simd::load_quad(reinterpret_cast<const uint8_t*>(vectors) + 4 * first, sizeof(Floats));
    return (Floats(quad[0]) + Floats(quad[1])) + (Floats(quad[2]) + Floats(quad[3]));
  };
  Floats sums = four_lanes(0);
  UNROLL for (int first = 4; first < kLanes; first += 4)
    sums += four_lanes(first);
  return sums;
}

// e^x is power * (1 + excess), for x <= 0. A NaN stays one, and a subnormal power is zero.
struct Exponential {
  Floats power, excess;

  METALQ_INLINE explicit Exponential(Floats x) {
    x = larger(x, splat(-88.0f));
    // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
    constexpr float kRounder = 0x1.8p23f + 127;
    const Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRounder));
    const Floats doublings = shifted - kRounder;
    // The logarithm of 2 in two parts, of which the first has exact multiples.
    const Floats rest = multiply_add(doublings, splat(-0x1.7f7d1cp-20f),
                                     multiply_add(doublings, splat(-0x1.62e4p-1f), x));
    constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f};
    Floats series = splat(1.0f / 5040);
    UNROLL for (const float term : kTerms)
      series = multiply_add(series, rest, splat(term));
    power = Floats(Words(shifted) << 23);
    excess = series * rest;
  }

  METALQ_INLINE Floats value() const { return multiply_add(power, excess, power); }
  METALQ_INLINE Floats less_one() const { return multiply_add(power, excess, power - 1.0f); }
};

inline float exponential(float x) {
  return Exponential(splat(x)).value()[0];
}

METALQ_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats fall = Exponential(-2.0f * magnitude(x)).less_one();
  return Floats(Words(magnitude(fall / (2.0f + fall))) | (Words(x) & 0x80000000));
}

}  // namespace metalq::kv
