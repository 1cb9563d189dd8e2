// With one token, transposing a run's codes costs more than summing across lanes afterwards.
//
//   load_by_row(first, stride)   load_quad's bytes, in the order that dot_by_row reads
//   dot_by_row<kLargest>(start, codes, x)
//       dot<kLargest, 8>, where each half of `codes` was made byte by byte from such loads
#pragma once

#include "simd.h"

namespace metalq::simd {

#if defined(METALQ_ISA_AVX2)

// Register i holds rows i and i + 4.
METALQ_INLINE Quad load_by_row(const uint8_t* first, ptrdiff_t stride) {
  Quad rows;
  UNROLL for (int i = 0; i < 4; ++i)
    rows[i] = Words(x86::load_segments(first + i * stride, 4 * stride));
  return rows;
}

template <int kLargest, int kFactor = 1>
METALQ_INLINE Ints dot_by_row(Ints start, const Bytes* codes, const int8_t* x) {
  using namespace x86;
  if constexpr (kLargest > 15) {
    // Only nibbles leave room to add sixteen products in sixteen bits.
    Bytes low[8], high[8];
    split_codes<8>(codes, low, high);
    return dot_by_row<15, 16>(dot_by_row<15>(start, low, x), high, x);
  } else {
    const auto products = [&](int word) {
      const Ints sixteen = Ints(_mm256_broadcastsi128_si256(load<__m128i>(x + word / 4 * 16)));
      return multiply_pairs(codes[word], sixteen);
    };
    const auto fold = [&](int i) {
      const Register a = add16(products(i), products(i + 4));
      const Register b = add16(products(i + 1), products(i + 5));
      return add16(zip_low32(a, b), zip_high32(a, b));
    };
    const Register ab = fold(0), cd = fold(2);
    return start + add_pairs(add16(zip_low64(ab, cd), zip_high64(ab, cd)), kFactor);
  }
}

#elif defined(METALQ_ISA_NEON_I8MM) || defined(METALQ_ISA_NEON_DOTPROD)

METALQ_INLINE Quad load_by_row(const uint8_t* first, ptrdiff_t stride) {
  return {load<Words>(first), load<Words>(first + stride), load<Words>(first + 2 * stride),
          load<Words>(first + 3 * stride)};
}

template <int kLargest>
METALQ_INLINE Ints dot_by_row(Ints start, const Bytes* codes, const int8_t* x) {
  const int8x16_t front = vld1q_s8(x), back = vld1q_s8(x + 16);
  const auto row = [&](int i) {
    const int32x4_t half = vdotq_s32(int32x4_t{}, int8x16_t(codes[i]), front);
    return vdotq_s32(half, int8x16_t(codes[i + 4]), back);
  };
  return start + Ints(vpaddq_s32(vpaddq_s32(row(0), row(1)), vpaddq_s32(row(2), row(3))));
}

#else

METALQ_INLINE Quad load_by_row(const uint8_t* first, ptrdiff_t stride) {
  return load_quad(first, stride);
}

template <int kLargest>
METALQ_INLINE Ints dot_by_row(Ints start, const Bytes* codes, const int8_t* x) {
  return dot<kLargest, 8>(start, codes, x);
}

#endif

}  // namespace metalq::simd
