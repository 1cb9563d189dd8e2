// activation(gate) * up, a vector at a time.
#pragma once

#include "float_io.h"
#include "kernels.h"

namespace metalq {

METALQ_INLINE Floats choose(Ints condition, Floats if_true, Floats if_false) {
  return Floats((condition & Ints(if_true)) | (~condition & Ints(if_false)));
}

// e^x for x <= 0, to about 3e-6, and zero where it would be subnormal.
METALQ_INLINE Floats decay(Floats x) {
  const Ints in_range = x > simd::splat(-87.0f);
  const Floats doublings = choose(in_range, x, Floats{}) * 1.44269504f;
  // Adding this rounds to an integer, and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  const Floats shifted = doublings + kRounder;
  const Floats rest = (doublings - (shifted - kRounder)) * 0.69314718f;
  Floats series = simd::splat(1.0f);
  UNROLL for (int term = 5; term > 0; --term)
    series = 1.0f + series * rest * (1.0f / term);
  return choose(in_range, Floats(Words(series) + (Words(shifted) << 23)), Floats{});
}

METALQ_INLINE Floats magnitude(Floats x) {
  return Floats(Words(x) & 0x7FFFFFFF);
}

// Each activation is x * F(x) for a symmetric distribution F. This is F(-size).
METALQ_INLINE Floats lower_tail(Floats size, Activation activation) {
  if (activation == Activation::kGelu) {
    // Abramowitz and Stegun's 7.1.26.
    const Floats z = size * 0.70710678f, t = 1.0f / (1.0f + z * 0.3275911f);
    const Floats series =
        0.254829592f +
        t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    return 0.5f * t * series * decay(-z * z);
  }
  if (activation == Activation::kGeluTanh) size *= 1.5957691216f + 0.0713548163f * size * size;
  const Floats odds = decay(-size);
  return odds / (1.0f + odds);
}

METALQ_INLINE Floats apply_gate(Floats gate, Floats up, Activation activation) {
  const Floats tail = lower_tail(magnitude(gate), activation);
  return gate * choose(gate < Floats{}, tail, 1.0f - tail) * up;
}

}  // namespace metalq
