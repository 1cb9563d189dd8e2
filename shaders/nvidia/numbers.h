// portable/numbers.h for NVIDIA GPUs, where converting an integer to a float is slow.
#include "common.h"

constant constexpr uint MOST_CODEBOOK_WORDS = 2048;
constant constexpr bool HAS_QUICK_MASKS = true;

template <typename T>
inline uint round_pair(float low, float high);

template <>
inline uint round_pair<half>(float low, float high) {
  uint pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <>
inline uint round_pair<bfloat>(float low, float high) {
  uint pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

inline uint byte_of(uint word, uint index) {
  uint byte;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(byte) : "r"(word), "r"(0x4440u + index));
  return byte;
}

// Copies that are nine bits apart put a nibble's bits, last first, at the tops of four bytes. The
// permute turns them round, and copies each through its byte.
inline uint2 bits_to_masks(uint bits) {
  uint2 masks;
  asm("prmt.b32 %0, %1, 0, 0x89AB;" : "=r"(masks.x) : "r"(bits * 0x80402010u));
  asm("prmt.b32 %0, %1, 0, 0x89AB;" : "=r"(masks.y) : "r"(bits * 0x08040201u));
  return masks;
}

// The compiler would move the doubling inside a masked amount, at two more instructions.
inline uint minus_twice(uint from, uint amount) {
  uint rest;
  asm("mad.lo.s32 %0, %1, -2, %2;" : "=r"(rest) : "r"(amount), "r"(from));
  return rest;
}

// The code goes into the mantissa of the power of two at which its lowest bit is worth one.
inline float centred_code(uint bits, uint mask, uint position, float zero) {
  const uint power = (127 + 23 - position) << 23;
  // (bits & mask) | power. Given two constants, the compiler would spend two instructions on it.
  uint sum;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(sum) : "r"(bits), "r"(mask << position), "r"(power));
  return as_type<float>(sum) - (as_type<float>(power) + zero);
}

// Read as a float, a small integer is the subnormal `masked * 2^-149`. These GPUs multiply
// subnormals exactly and at full speed, so the conversion costs nothing.
inline float masked_to_float(uint masked) {
  return as_type<float>(masked);
}

struct Lift {
  float gain;
  float unit;
};

// Lifts the largest activation to just under 2^127, so that products with subnormals are normal.
template <bool ARE_HALVES, uint COUNT>
inline Lift choose_lift(const thread float* values) {
  float largest = 0.5f;
  UNROLL for (uint i = 0; i < COUNT; ++i) { largest = max(largest, fabs(values[i])); }
  // A half's range is narrow enough for one fixed gain.
  if (ARE_HALVES) largest = 65504.0f;
  const uint power = as_type<uint>(largest) & 0x7F800000u;
  return {as_type<float>(((253u + 127u) << 23) - power), as_type<float>(power)};
}

// gain * unit is 2^126, which leaves 2^23 of the 2^149.
inline float lower(float products, float unit) {
  return products * 0x1p23f * unit;
}
