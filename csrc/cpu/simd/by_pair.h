// Arm's i8mm multiplies eight bytes of two rows by eight bytes of two tokens in one instruction.
//
//   kPairsTokens                 whether the instruction set has that, and so defines the rest
//   pair_rows<kWords>(codes)     puts the codes in the order that the next two read
//   dot_pair<kWords>(codes, x)   dot for each of two tokens, whose bytes alternate in eights
//   dot_by_pair<kWords>(codes, x)
//       dot for a token that has no partner
#pragma once

#include "simd.h"

namespace metalq::simd {

constexpr int kPairedBytes = 8;

#ifdef METALQ_ISA_NEON_I8MM

constexpr bool kPairsTokens = true;

// Even words get eight bytes each of rows 0 and 1, and odd words those of rows 2 and 3.
template <int kWords>
METALQ_INLINE void pair_rows(Bytes* codes) {
  UNROLL for (int word = 0; word < kWords; word += 2) {
    const auto front = uint32x4_t(codes[word]), back = uint32x4_t(codes[word + 1]);
    codes[word] = Bytes(vzip1q_u32(front, back));
    codes[word + 1] = Bytes(vzip2q_u32(front, back));
  }
}

template <int kWords>
METALQ_INLINE std::array<Ints, 2> dot_pair(const Bytes* codes, const int8_t* x) {
  int32x4_t upper{}, lower{};  // two rows for the first token, then for the second
  UNROLL for (int word = 0; word < kWords; word += 2) {
    const int8x16_t both = vld1q_s8(x + kPairedBytes * word);
    upper = vmmlaq_s32(upper, both, int8x16_t(codes[word]));
    lower = vmmlaq_s32(lower, both, int8x16_t(codes[word + 1]));
  }
  return {Ints(vzip1q_s64(int64x2_t(upper), int64x2_t(lower))),
          Ints(vzip2q_s64(int64x2_t(upper), int64x2_t(lower)))};
}

template <int kWords>
METALQ_INLINE Ints dot_by_pair(const Bytes* codes, const int8_t* x) {
  int32x4_t upper{}, lower{};  // two lanes for each row
  UNROLL for (int word = 0; word < kWords; word += 2) {
    const auto twice = int8x16_t(vdupq_n_s64(load<int64_t>(x + 4 * word)));
    upper = vdotq_s32(upper, twice, int8x16_t(codes[word]));
    lower = vdotq_s32(lower, twice, int8x16_t(codes[word + 1]));
  }
  return Ints(vpaddq_s32(upper, lower));
}

#else

constexpr bool kPairsTokens = false;

// Only discarded branches name these.
template <int kWords>
void pair_rows(Bytes* codes);
template <int kWords>
std::array<Ints, 2> dot_pair(const Bytes* codes, const int8_t* x);
template <int kWords>
Ints dot_by_pair(const Bytes* codes, const int8_t* x);

#endif

}  // namespace metalq::simd
