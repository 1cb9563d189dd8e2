// Conversions between codes and floats, in plain Metal.
#include "common.h"

// A larger copy would leave an Apple GPU room for too few threadgroups.
constant constexpr uint MOST_CODEBOOK_WORDS = 1024;

// Whether `bits_to_masks` is quicker than looking its result up.
constant constexpr bool HAS_QUICK_MASKS = false;

// Two floats rounded to a 16-bit type, the first in the low half.
template <typename T>
INLINE uint round_pair(float low, float high) {
  return uint(as_type<ushort>(static_cast<T>(low))) | uint(as_type<ushort>(static_cast<T>(high)))
                                                          << 16;
}

INLINE uint byte_of(uint word, uint index) {
  return word >> (8 * index) & 255u;
}

// Byte i is all ones if bit i of the eight is set, and zero if not.
INLINE uint2 bits_to_masks(uint bits) {
  return uint2(((bits & 15u) * 0x00204081u & 0x01010101u) * 255u,
               ((bits >> 4) * 0x00204081u & 0x01010101u) * 255u);
}

INLINE uint minus_twice(uint from, uint amount) {
  return from - 2 * amount;
}

// `(bits >> position & mask) - zero`, exactly, for a code within the low 16 bits.
INLINE float centred_code(uint bits, uint mask, uint position, float zero) {
  return fma(float(bits & (mask << position)), 1.0f / float(1u << position), -zero);
}

// A float proportional to `masked`, which is below 2^24. A target may return a tiny multiple;
// the other factor is then multiplied by `Lift::gain` first, and `lower` undoes both.
INLINE float masked_to_float(uint masked) {
  return float(masked);
}

struct Lift {
  float gain;
  float unit;
};

template <bool ARE_HALVES, uint COUNT>
INLINE Lift choose_lift(const thread float*) {
  return {1.0f, 1.0f};
}

INLINE float lower(float products, float) {
  return products;
}
