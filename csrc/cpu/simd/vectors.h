// Vector types of METALQ_VECTOR_BYTES bytes. GCC and clang give them the arithmetic operators, and
// a cast between two of them keeps the bits.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

// Vectors stay in registers only when the helpers are inlined and the loops over them unrolled.
// With a sanitizer's checks in every copy, that would take minutes to compile.
#ifdef __SANITIZE_ADDRESS__
#define METALQ_INLINE inline
#define UNROLL
#define NO_UNROLL
#else
#define METALQ_INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
#endif
#define METALQ_OUTLINE __attribute__((noinline))

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "GGML's blocks are little-endian");

namespace metalq::simd {

constexpr int kLanes = METALQ_VECTOR_BYTES / 4;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));    // four to a lane
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));  // one to a lane

// Sixteen bytes for each lane: element i holds bytes 4i to 4i + 3.
using Quad = std::array<Words, 4>;

// Sixteen floats, which can stay in registers.
using FloatTable = std::array<Floats, 16 / kLanes>;

template <class T>
METALQ_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

template <class T>
METALQ_INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof(T));
}

// An AVX2 core may look only a few dozen instructions ahead, so there the order of a product's
// instructions matters, and the compiler is held to it.
#ifdef METALQ_ISA_AVX2
constexpr bool kShortSighted = true;
#else
constexpr bool kShortSighted = false;
#endif

// The values that pass through here are computed in the order of the calls.
template <class Vector>
METALQ_INLINE Vector in_order(Vector value) {
#ifdef METALQ_ISA_AVX2
  asm volatile("" : "+x"(value));
#endif
  return value;
}

// Subtracting zero keeps the sign of a zero, so it compiles to a bare broadcast.
METALQ_INLINE Floats splat(float value) {
  return value - Floats{};
}
METALQ_INLINE Ints splat(int32_t value) {
  return value - Ints{};
}

METALQ_INLINE Floats to_floats(Ints values) {
  return __builtin_convertvector(values, Floats);
}

METALQ_INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    numbers[lane] = lane;
  return numbers;
}

// Sixteen floats, and the same by byte, for shuffles that look up many bytes at once.
struct NibbleTable {
  float values[16];
  int8_t planes[4][16];

  explicit NibbleTable(const float* source) {
    std::memcpy(values, source, sizeof(values));
    const auto* bytes = reinterpret_cast<const int8_t*>(source);
    for (int i = 0; i < 64; ++i) planes[i % 4][i / 4] = bytes[i];
  }
};

// For a byte shuffle within 128 bits: where each lane finds its own byte `index`, four times.
METALQ_INLINE Words own_byte_positions(int index) {
  Words positions{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    positions[lane] = lane % 4 * 0x04040404;
  return positions + index * 0x01010101;
}

}  // namespace metalq::simd
