// AVX2 multiplies bytes into two sixteen-bit sums a lane, and widening those takes the multiplier
// too. They may wrap on the way, so a run needs only one widening if their last values fit.
//
//   short_products(codes, x)     in each lane's low half, its bytes 0 and 1 times x[0] and x[1]; in
//                                its high half, the same for 2 and 3
//   add_shorts(a, b)             half by half
//   widen(sums)                  the sum of each lane's halves
#pragma once

#include "simd.h"

namespace metalq::simd {

#ifdef METALQ_ISA_AVX2

constexpr bool kHasShortSums = true;

METALQ_INLINE Ints short_products(Bytes codes, const int8_t* x) {
  return in_order(Ints(x86::multiply_pairs(codes, splat(load<int32_t>(x)))));
}

METALQ_INLINE Ints add_shorts(Ints a, Ints b) {
  return in_order(Ints(x86::add16(x86::Register(a), x86::Register(b))));
}

METALQ_INLINE Ints widen(Ints sums) {
  return x86::add_pairs(x86::Register(sums), 1);
}

#else

constexpr bool kHasShortSums = false;

// For templates to name in the branches that they leave out.
Ints short_products(Bytes codes, const int8_t* x);
Ints add_shorts(Ints a, Ints b);
Ints widen(Ints sums);

#endif

}  // namespace metalq::simd
