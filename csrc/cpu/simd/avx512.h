// The 512-bit instructions that x86.h builds on.
#pragma once

#define METALQ_VECTOR_BYTES 64
#include "vectors.h"

namespace metalq::simd {

constexpr int kRegisters = 32;

METALQ_INLINE Ints load_signed_bytes(const void* source) {
  return Ints(_mm512_cvtepi8_epi32(load<__m128i>(source)));
}

METALQ_INLINE Ints load_unsigned_bytes(const void* source) {
  return Ints(_mm512_cvtepu8_epi32(load<__m128i>(source)));
}

METALQ_INLINE Floats look_up_floats(const FloatTable& table, Words indices) {
  return _mm512_permutexvar_ps(__m512i(indices), table[0]);
}

METALQ_INLINE void decode_nibbles(const NibbleTable& table, const uint8_t* source, float* out) {
  const __m128i low = load<__m128i>(source), high = _mm_srli_epi16(low, 4);
  const auto look_up = [&](__m128i indices) {
    return _mm512_permutexvar_ps(_mm512_cvtepu8_epi32(indices), load<Floats>(table.values));
  };
  store(out, look_up(_mm_unpacklo_epi8(low, high)));
  store(out + 16, look_up(_mm_unpackhi_epi8(low, high)));
}

METALQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

METALQ_INLINE Halves low_halves(Words words) {
  return Halves(_mm512_cvtepi32_epi16(__m512i(words)));
}

METALQ_INLINE Floats from_float16(Halves halves) {
  return _mm512_cvtph_ps(__m256i(halves));
}

METALQ_INLINE Halves to_float16(Floats values) {
  return Halves(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

METALQ_INLINE Bytes lookup(const int8_t (&table)[16], Bytes indices) {
  const __m512i repeated = _mm512_broadcast_i32x4(load<__m128i>(table));
  return Bytes(_mm512_shuffle_epi8(repeated, __m512i(indices)));
}

METALQ_INLINE Bytes repeat_byte(Words words, int index) {
  return Bytes(_mm512_shuffle_epi8(__m512i(words), __m512i(own_byte_positions(index))));
}

METALQ_INLINE Bytes add_where_set(Bytes base, uint8_t step, Bytes bytes, Bytes bits) {
  const __mmask64 is_set = _mm512_test_epi8_mask(__m512i(bytes), __m512i(bits));
  return Bytes(_mm512_mask_add_epi8(__m512i(base), is_set, __m512i(base), _mm512_set1_epi8(step)));
}

// One permute covers 64 entries, and the index's higher bits choose among several. That is far
// quicker than a gather.
template <int kEntries>
METALQ_INLINE __m512i look_up_halves(const uint16_t* table, __m512i indices) {
  if constexpr (kEntries == 64) {
    return _mm512_permutex2var_epi16(load<__m512i>(table), indices, load<__m512i>(table + 32));
  } else {
    constexpr int kHalf = kEntries / 2;
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(kHalf)),
                                   look_up_halves<kHalf>(table, indices),
                                   look_up_halves<kHalf>(table + kHalf, indices));
  }
}

template <int kEntries>
METALQ_OUTLINE void look_up_pairs(const uint16_t* __restrict table, Words* pairs, int count) {
  for (int i = 0; i < count; ++i) {
    pairs[i] = Words(look_up_halves<kEntries>(table, __m512i(pairs[i])));
  }
}

namespace x86 {

using Register = __m512i;

METALQ_INLINE Register load_segments(const uint8_t* first, ptrdiff_t stride) {
  Register segments = _mm512_castsi128_si512(load<__m128i>(first));
  segments = _mm512_inserti32x4(segments, load<__m128i>(first + stride), 1);
  segments = _mm512_inserti32x4(segments, load<__m128i>(first + 2 * stride), 2);
  return _mm512_inserti32x4(segments, load<__m128i>(first + 3 * stride), 3);
}

METALQ_INLINE Register zip_low32(Register a, Register b) {
  return _mm512_unpacklo_epi32(a, b);
}
METALQ_INLINE Register zip_high32(Register a, Register b) {
  return _mm512_unpackhi_epi32(a, b);
}
METALQ_INLINE Register zip_low64(Register a, Register b) {
  return _mm512_unpacklo_epi64(a, b);
}
METALQ_INLINE Register zip_high64(Register a, Register b) {
  return _mm512_unpackhi_epi64(a, b);
}

METALQ_INLINE Register multiply_pairs(Bytes codes, Ints x) {
  return _mm512_maddubs_epi16(Register(codes), Register(x));
}

METALQ_INLINE Register add16(Register a, Register b) {
  return _mm512_add_epi16(a, b);
}

METALQ_INLINE Ints add_pairs(Register pairs, int16_t factor) {
  return Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(factor)));
}

}  // namespace x86
}  // namespace metalq::simd
