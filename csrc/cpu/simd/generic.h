// No intrinsics: the compiler maps these onto whatever the processor has.
#pragma once

#define METALQ_VECTOR_BYTES 16
#include "scalar_lookup.h"
#include "vectors.h"

namespace metalq::simd {

constexpr int kRegisters = 16;

METALQ_INLINE Quad load_quad(const uint8_t* first, ptrdiff_t stride) {
  Quad quad;
  UNROLL for (int word = 0; word < 4; ++word) {
    const uint8_t* source = first + 4 * word;
    quad[word] = Words{load<uint32_t>(source), load<uint32_t>(source + stride),
                       load<uint32_t>(source + 2 * stride), load<uint32_t>(source + 3 * stride)};
  }
  return quad;
}

METALQ_INLINE Ints load_signed_bytes(const void* source) {
  const auto* bytes = static_cast<const int8_t*>(source);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

METALQ_INLINE Ints load_unsigned_bytes(const void* source) {
  const auto* bytes = static_cast<const uint8_t*>(source);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

METALQ_INLINE Floats look_up_floats(const FloatTable& table, Words indices) {
  const auto at = [&](int lane) {
    return load<float>(reinterpret_cast<const uint8_t*>(&table) + 4 * (indices[lane] & 15));
  };
  return Floats{at(0), at(1), at(2), at(3)};
}

METALQ_INLINE void decode_nibbles(const NibbleTable& table, const uint8_t* source, float* out) {
  for (int i = 0; i < 32; i += kLanes, source += 2) {
    const auto level = [&](int lane) {
      return table.values[load<uint16_t>(source) >> 4 * lane & 15];
    };
    store(out + i, Floats{level(0), level(1), level(2), level(3)});
  }
}

METALQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return a * b + c;
}

METALQ_INLINE Halves low_halves(Words words) {
  return __builtin_convertvector(words, Halves);
}

namespace generic {

constexpr uint32_t kInfinity = 0x7F800000;
constexpr uint32_t kExponentGap = (127 - 15) << 23;  // float32's bias less float16's

METALQ_INLINE Words select(Ints mask, Words chosen, Words otherwise) {
  return (Words(mask) & chosen) | (~Words(mask) & otherwise);
}

}  // namespace generic

METALQ_INLINE Floats from_float16(Halves halves) {
  using namespace generic;
  const Words bits = __builtin_convertvector(halves, Words);
  const Words magnitude = bits & 0x7FFF;
  const Words subnormal = Words(to_floats(Ints(magnitude)) * 0x1p-24f);
  Words result = select(magnitude < 0x0400, subnormal, (magnitude << 13) + kExponentGap);
  result = select(magnitude >= 0x7C00, result | kInfinity, result);
  return Floats(result | (bits & 0x8000) << 16);
}

METALQ_INLINE Halves to_float16(Floats values) {
  using namespace generic;
  const Words magnitude = Words(values) & 0x7FFFFFFF;
  const Words normal = (magnitude - kExponentGap + 0x0FFF + (magnitude >> 13 & 1)) >> 13;
  // Floats just above one half are 2^-24 apart, like float16's subnormals, so this sum rounds.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - Words(splat(0.5f));
  Words result = select(Floats(magnitude) < 0x1p-14f, subnormal, normal);
  result = select(Floats(magnitude) >= 0x1p16f, Words{} + 0x7C00, result);
  result = select(magnitude > kInfinity, Words{} + 0x7E00, result);
  return low_halves(result | (Words(values) >> 16 & 0x8000));
}

// Sixteen scalar loads in every caller would be slow to compile.
METALQ_OUTLINE inline Bytes lookup(const int8_t (&table)[16], Bytes indices) {
  Bytes values{};
  for (int i = 0; i < 4 * kLanes; ++i) values[i] = table[indices[i]];
  return values;
}

METALQ_INLINE Bytes repeat_byte(Words words, int index) {
  const Words once = words >> 8 * index & 0xFF, twice = once | once << 8;
  return Bytes(twice | twice << 16);
}

METALQ_INLINE Bytes add_where_set(Bytes base, uint8_t step, Bytes bytes, Bytes bits) {
  return base + (Bytes((bytes & bits) == bits) & step);
}

constexpr bool kUnsignedCodes = false;

template <int kLargest, int kWords>
METALQ_INLINE Ints dot(Ints start, const Bytes* codes, const int8_t* x) {
  // Nearly every vector unit multiplies sixteen-bit integers, and two products fit in one.
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));
  const auto even = [](Bytes bytes) { return Shorts(UnsignedShorts(bytes) << 8) >> 8; };
  const auto odd = [](Bytes bytes) { return Shorts(bytes) >> 8; };
  UNROLL for (int word = 0; word < kWords; ++word) {
    const Bytes four = Bytes(splat(load<int32_t>(x + 4 * word)));
    const Shorts pairs = even(codes[word]) * even(four) + odd(codes[word]) * odd(four);
    start += (Ints(Words(pairs) << 16) >> 16) + (Ints(pairs) >> 16);
  }
  return start;
}

}  // namespace metalq::simd
