// What AVX2 and AVX-512 share. Both treat a register as a row of 128-bit segments.
#pragma once

// GCC 12 warns about the deliberately undefined operands in its own AVX-512 header.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <algorithm>

#ifdef METALQ_ISA_AVX2
#include "avx2.h"
#else
#include "avx512.h"
#endif

namespace metalq::simd {

METALQ_INLINE Quad load_quad(const uint8_t* first, ptrdiff_t stride) {
  using namespace x86;
  // Segment s of the i-th register belongs to lane 4s + i, so no word has to leave its segment.
  const Register a = load_segments(first, 4 * stride);
  const Register b = load_segments(first + stride, 4 * stride);
  const Register c = load_segments(first + 2 * stride, 4 * stride);
  const Register d = load_segments(first + 3 * stride, 4 * stride);
  const Register ab_low = zip_low32(a, b), ab_high = zip_high32(a, b);
  const Register cd_low = zip_low32(c, d), cd_high = zip_high32(c, d);
  return {Words(zip_low64(ab_low, cd_low)), Words(zip_high64(ab_low, cd_low)),
          Words(zip_low64(ab_high, cd_high)), Words(zip_high64(ab_high, cd_high))};
}

constexpr bool kUnsignedCodes = true;

#ifdef METALQ_ISA_AVX512_VNNI

template <int kLargest, int kWords>
METALQ_INLINE Ints dot(Ints start, const Bytes* codes, const int8_t* x) {
  __m512i sum = __m512i(start);
  UNROLL for (int word = 0; word < kWords; ++word) {
    const Ints four = splat(load<int32_t>(x + 4 * word));
    sum = _mm512_dpbusd_epi32(sum, __m512i(codes[word]), __m512i(four));
  }
  return Ints(sum);
}

#else

template <int kWords>
METALQ_INLINE void split_codes(const Bytes* codes, Bytes* low, Bytes* high) {
  UNROLL for (int word = 0; word < kWords; ++word) {
    low[word] = codes[word] & 15;
    high[word] = Bytes(Words(codes[word]) >> 4) & 15;
  }
}

struct NoWork {
  METALQ_INLINE void operator()() const {}
};

// `meanwhile` is called once, while the last multiplications are under way.
template <int kLargest, int kWords, int kFactor = 1, class Work = NoWork>
METALQ_INLINE Ints dot(Ints start, const Bytes* codes, const int8_t* x, Work meanwhile = {}) {
  // Products come in pairs, added in sixteen bits. Small codes leave room to add several pairs.
  constexpr int kWordsThatFit = std::min(kWords, INT16_MAX / (2 * kLargest * 127));
  if constexpr (kWordsThatFit == 0) {
    // Even one pair could saturate, so take the codes a nibble at a time.
    Bytes low[kWords], high[kWords];
    split_codes<kWords>(codes, low, high);
    return dot<15, kWords, 16>(dot<15, kWords>(start, low, x), high, x, meanwhile);
  } else {
    UNROLL for (int first = 0; first < kWords; first += kWordsThatFit) {
      // Each product is added only once the next is under way.
      x86::Register pairs{}, latest{};
      UNROLL for (int word = first; word < first + kWordsThatFit; ++word) {
        if (word >= kWords) break;
        const Ints four = splat(load<int32_t>(x + 4 * word));
        const x86::Register product = in_order(x86::multiply_pairs(codes[word], four));
        pairs = word > first + 1 ? in_order(x86::add16(pairs, latest)) : latest;
        latest = product;
      }
      if (first + kWordsThatFit >= kWords) meanwhile();
      start += x86::add_pairs(x86::add16(pairs, in_order(latest)), kFactor);
    }
    return start;
  }
}

#endif

}  // namespace metalq::simd
