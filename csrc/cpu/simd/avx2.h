// The 256-bit instructions that x86.h builds on.
#pragma once

#define METALQ_VECTOR_BYTES 32
#include "scalar_lookup.h"
#include "vectors.h"

namespace metalq::simd {

constexpr int kRegisters = 16;

METALQ_INLINE Ints load_signed_bytes(const void* source) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
}

METALQ_INLINE Ints load_unsigned_bytes(const void* source) {
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
}

METALQ_INLINE Floats look_up_floats(const FloatTable& table, Words indices) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table[0], __m256i(indices)),
                          _mm256_permutevar8x32_ps(table[1], __m256i(indices)),
                          Floats(indices << 28));
}

METALQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

METALQ_INLINE Halves low_halves(Words words) {
  const __m256i low = __m256i(words & 0xFFFF);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

METALQ_INLINE Floats from_float16(Halves halves) {
  return _mm256_cvtph_ps(__m128i(halves));
}

METALQ_INLINE Halves to_float16(Floats values) {
  return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

METALQ_INLINE Bytes lookup(const int8_t (&table)[16], Bytes indices) {
  const __m256i repeated = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Bytes(_mm256_shuffle_epi8(repeated, __m256i(indices)));
}

METALQ_INLINE void decode_nibbles(const NibbleTable& table, const uint8_t* source, float* out) {
  // Zips stay within a segment, so each segment starts with the bytes that it will end up with.
  const __m256i own = _mm256_setr_epi16(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const Words spread = Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(source)),
                                                 __m256i(Words(own) | 0x80008000)));
  const Bytes indices = Bytes((spread | spread << 4) & 0x0F0F0F0F);
  const auto plane = [&](int i) { return __m256i(lookup(table.planes[i], indices)); };
  const __m256i a = plane(0), b = plane(1), c = plane(2), d = plane(3);
  const __m256i ab_low = _mm256_unpacklo_epi8(a, b), ab_high = _mm256_unpackhi_epi8(a, b);
  const __m256i cd_low = _mm256_unpacklo_epi8(c, d), cd_high = _mm256_unpackhi_epi8(c, d);
  store(out, _mm256_unpacklo_epi16(ab_low, cd_low));
  store(out + 8, _mm256_unpackhi_epi16(ab_low, cd_low));
  store(out + 16, _mm256_unpacklo_epi16(ab_high, cd_high));
  store(out + 24, _mm256_unpackhi_epi16(ab_high, cd_high));
}

METALQ_INLINE Bytes repeat_byte(Words words, int index) {
  return Bytes(_mm256_shuffle_epi8(__m256i(words), __m256i(own_byte_positions(index))));
}

METALQ_INLINE Bytes add_where_set(Bytes base, uint8_t step, Bytes bytes, Bytes bits) {
  // This takes the sign of the bit, and the top one is negative.
  const Bytes steps = bits == 0x80 ? Bytes{} - step : Bytes{} + step;
  return base + Bytes(_mm256_sign_epi8(__m256i(steps), __m256i(bytes & bits)));
}

namespace x86 {

using Register = __m256i;

METALQ_INLINE Register load_segments(const uint8_t* first, ptrdiff_t stride) {
  return _mm256_set_m128i(load<__m128i>(first + stride), load<__m128i>(first));
}

METALQ_INLINE Register zip_low32(Register a, Register b) {
  return _mm256_unpacklo_epi32(a, b);
}
METALQ_INLINE Register zip_high32(Register a, Register b) {
  return _mm256_unpackhi_epi32(a, b);
}
METALQ_INLINE Register zip_low64(Register a, Register b) {
  return _mm256_unpacklo_epi64(a, b);
}
METALQ_INLINE Register zip_high64(Register a, Register b) {
  return _mm256_unpackhi_epi64(a, b);
}

METALQ_INLINE Register multiply_pairs(Bytes codes, Ints x) {
  return _mm256_maddubs_epi16(Register(codes), Register(x));
}

METALQ_INLINE Register add16(Register a, Register b) {
  return _mm256_add_epi16(a, b);
}

METALQ_INLINE Ints add_pairs(Register pairs, int16_t factor) {
  return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(factor)));
}

}  // namespace x86
}  // namespace metalq::simd
