// With one token, transposing a run's codes costs more than summing across lanes afterwards.
//
//   load_by_row(first, stride)   load_quad's bytes, in the order that these read:
//   dot_by_row<kLargest, kShort>(start, codes, x)
//       dot<kLargest, 8>, where each half of `codes` was made byte by byte from such loads. With
//       kShort, `start` begins two short sums.
//   code_by_row(codes, position) code_by_lane, for such codes
#pragma once

#include "short_sums.h"

namespace metalq::simd {

// One of a run's 32 codes, in the top byte of each lane.
METALQ_INLINE Bytes code_by_lane(const Bytes* codes, unsigned position) {
  // Only this copy is indexed by a variable, so the codes themselves can stay in registers.
  Bytes stored[8];
  UNROLL for (int word = 0; word < 8; ++word)
    stored[word] = codes[word];
  return repeat_byte(Words(stored[position / 4]), position % 4);
}

#if defined(METALQ_ISA_AVX2)

// Register i holds rows i and i + 4.
METALQ_INLINE Quad load_by_row(const uint8_t* first, ptrdiff_t stride) {
  Quad rows;
  UNROLL for (int i = 0; i < 4; ++i)
    rows[i] = Words(x86::load_segments(first + i * stride, 4 * stride));
  return rows;
}

template <int kLargest, bool kShort, int kFactor = 1>
METALQ_INLINE Ints dot_by_row(Ints start, const Bytes* codes, const int8_t* x) {
  using namespace x86;
  if constexpr (kLargest > 15 && !kShort) {
    // Only nibbles leave room to add sixteen products in sixteen bits.
    Bytes low[8], high[8];
    split_codes<8>(codes, low, high);
    return dot_by_row<15, false, 16>(dot_by_row<15, false>(start, low, x), high, x);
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
    const Register sums = add16(zip_low64(ab, cd), zip_high64(ab, cd));
    return kShort ? widen(Ints(add16(sums, Register(start)))) : start + add_pairs(sums, kFactor);
  }
}

METALQ_INLINE Bytes code_by_row(const Bytes* codes, unsigned position) {
  // An index with its top bit set picks zero, so only one half of the run has a say.
  const Bytes which = Bytes{} + static_cast<uint8_t>(position);
  const auto rows = [&](int i) {
    return _mm256_shuffle_epi8(__m256i(codes[i]), __m256i(which + 0x70)) |
           _mm256_shuffle_epi8(__m256i(codes[i + 4]), __m256i(which - 16));
  };
  return Bytes(_mm256_blend_epi32(_mm256_blend_epi32(rows(0), rows(1), 0x22),
                                  _mm256_blend_epi32(rows(2), rows(3), 0x88), 0xCC));
}

#elif defined(METALQ_ISA_NEON_DOTPROD)

METALQ_INLINE Quad load_by_row(const uint8_t* first, ptrdiff_t stride) {
  return {load<Words>(first), load<Words>(first + stride), load<Words>(first + 2 * stride),
          load<Words>(first + 3 * stride)};
}

template <int kLargest, bool kShort>
METALQ_INLINE Ints dot_by_row(Ints start, const Bytes* codes, const int8_t* x) {
  const int8x16_t front = vld1q_s8(x), back = vld1q_s8(x + 16);
  const auto row = [&](int i) {
    const int32x4_t half = vdotq_s32(int32x4_t{}, int8x16_t(codes[i]), front);
    return vdotq_s32(half, int8x16_t(codes[i + 4]), back);
  };
  return start + Ints(vpaddq_s32(vpaddq_s32(row(0), row(1)), vpaddq_s32(row(2), row(3))));
}

METALQ_INLINE Bytes code_by_row(const Bytes* codes, unsigned position) {
  Words picked{};
  UNROLL for (int i = 0; i < 4; ++i) {
    // An index beyond the row's 32 codes picks zero, which leaves the other lanes alone.
    Words which = ~Words{};
    which[i] = position << 24;
    const uint8x16x2_t row = {{uint8x16_t(codes[i]), uint8x16_t(codes[i + 4])}};
    picked |= Words(vqtbl2q_u8(row, uint8x16_t(which)));
  }
  return Bytes(picked);
}

#else

METALQ_INLINE Quad load_by_row(const uint8_t* first, ptrdiff_t stride) {
  return load_quad(first, stride);
}

template <int kLargest, bool kShort>
METALQ_INLINE Ints dot_by_row(Ints start, const Bytes* codes, const int8_t* x) {
  return dot<kLargest, 8>(start, codes, x);
}

METALQ_INLINE Bytes code_by_row(const Bytes* codes, unsigned position) {
  return code_by_lane(codes, position);
}

#endif

}  // namespace metalq::simd
