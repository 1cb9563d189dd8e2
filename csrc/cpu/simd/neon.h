// 64-bit Arm, with or without the dot-product extension.
#pragma once

#include <arm_neon.h>

#define METALQ_VECTOR_BYTES 16
#include "scalar_lookup.h"
#include "vectors.h"

namespace metalq::simd {

constexpr int kRegisters = 32;

METALQ_INLINE Quad load_quad(const uint8_t* first, ptrdiff_t stride) {
  const auto a = load<uint32x4_t>(first), b = load<uint32x4_t>(first + stride);
  const auto c = load<uint32x4_t>(first + 2 * stride), d = load<uint32x4_t>(first + 3 * stride);
  const uint32x4_t ac_low = vzip1q_u32(a, c), ac_high = vzip2q_u32(a, c);
  const uint32x4_t bd_low = vzip1q_u32(b, d), bd_high = vzip2q_u32(b, d);
  return {Words(vzip1q_u32(ac_low, bd_low)), Words(vzip2q_u32(ac_low, bd_low)),
          Words(vzip1q_u32(ac_high, bd_high)), Words(vzip2q_u32(ac_high, bd_high))};
}

METALQ_INLINE Ints load_signed_bytes(const void* source) {
  const auto bytes = int8x8_t(vdup_n_u32(load<uint32_t>(source)));
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

METALQ_INLINE Ints load_unsigned_bytes(const void* source) {
  const auto bytes = uint8x8_t(vdup_n_u32(load<uint32_t>(source)));
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
}

METALQ_INLINE Floats look_up_floats(const FloatTable& table, Words indices) {
  const uint8x16x4_t bytes = {
      {uint8x16_t(table[0]), uint8x16_t(table[1]), uint8x16_t(table[2]), uint8x16_t(table[3])}};
  return Floats(vqtbl4q_u8(bytes, uint8x16_t((indices & 15) * 0x04040404 + 0x03020100)));
}

METALQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

METALQ_INLINE Halves low_halves(Words words) {
  return Halves(vmovn_u32(uint32x4_t(words)));
}

METALQ_INLINE Floats from_float16(Halves halves) {
  return Floats(vcvt_f32_f16(float16x4_t(halves)));
}

METALQ_INLINE Halves to_float16(Floats values) {
  return Halves(vcvt_f16_f32(float32x4_t(values)));
}

METALQ_INLINE Bytes lookup(const int8_t (&table)[16], Bytes indices) {
  return Bytes(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(indices)));
}

METALQ_INLINE void decode_nibbles(const NibbleTable& table, const uint8_t* source, float* out) {
  const uint8x16_t bytes = vld1q_u8(source), low = bytes & 15, high = bytes >> 4;
  const auto look_up = [&](uint8x16_t indices, float* target) {
    const auto plane = [&](int i) { return uint8x16_t(lookup(table.planes[i], Bytes(indices))); };
    const uint8x16x4_t planes = {{plane(0), plane(1), plane(2), plane(3)}};
    vst4q_u8(reinterpret_cast<uint8_t*>(target), planes);
  };
  look_up(vzip1q_u8(low, high), out);
  look_up(vzip2q_u8(low, high), out + 16);
}

METALQ_INLINE Bytes repeat_byte(Words words, int index) {
  return Bytes(vqtbl1q_u8(uint8x16_t(words), uint8x16_t(own_byte_positions(index))));
}

METALQ_INLINE Bytes add_where_set(Bytes base, uint8_t step, Bytes bytes, Bytes bits) {
  return base + (Bytes(vtstq_u8(uint8x16_t(bytes), uint8x16_t(bits))) & step);
}

constexpr bool kUnsignedCodes = false;

#if defined(METALQ_ISA_NEON_I8MM) || defined(METALQ_ISA_NEON_DOTPROD)

template <int kLargest, int kWords>
METALQ_INLINE Ints dot(Ints start, const Bytes* codes, const int8_t* x) {
  int32x4_t sum = int32x4_t(start);
  UNROLL for (int word = 0; word < kWords; word += 4) {
    const int8x16_t sixteen = vld1q_s8(x + 4 * word);
    sum = vdotq_laneq_s32(sum, int8x16_t(codes[word]), sixteen, 0);
    sum = vdotq_laneq_s32(sum, int8x16_t(codes[word + 1]), sixteen, 1);
    sum = vdotq_laneq_s32(sum, int8x16_t(codes[word + 2]), sixteen, 2);
    sum = vdotq_laneq_s32(sum, int8x16_t(codes[word + 3]), sixteen, 3);
  }
  return Ints(sum);
}

#else

template <int kLargest, int kWords>
METALQ_INLINE Ints dot(Ints start, const Bytes* codes, const int8_t* x) {
  // Products are sixteen bits wide. Small codes leave room to add more before widening.
  constexpr int kWordsThatFit = INT16_MAX / (kLargest * 127);
  int16x8_t low{}, high{};  // lanes 0 and 1, lanes 2 and 3
  int32x4_t wide_low{}, wide_high{};
  UNROLL for (int word = 0; word < kWords; ++word) {
    const auto four = int8x16_t(splat(load<int32_t>(x + 4 * word)));
    low = vmlal_s8(low, vget_low_s8(int8x16_t(codes[word])), vget_low_s8(four));
    high = vmlal_high_s8(high, int8x16_t(codes[word]), four);
    if ((word + 1) % kWordsThatFit == 0 || word + 1 == kWords) {
      wide_low = vpadalq_s16(wide_low, low);
      wide_high = vpadalq_s16(wide_high, high);
      low = high = int16x8_t{};
    }
  }
  return start + Ints(vpaddq_s32(wide_low, wide_high));
}

#endif

}  // namespace metalq::simd
