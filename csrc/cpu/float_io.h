// Moves values between float32 and the caller's float type, at any alignment.
#pragma once

#include "kernels.h"
#include "panel.h"

namespace metalq {

inline const void* element(const void* array, FloatType type, int64_t index) {
  return static_cast<const uint8_t*>(array) + index * size_of(type);
}

inline void* element(void* array, FloatType type, int64_t index) {
  return static_cast<uint8_t*>(array) + index * size_of(type);
}

METALQ_INLINE Halves to_bfloat16(Floats values) {
  const Words bits = Words(values);
  const Words nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  // Rounding could carry a NaN into infinity or zero.
  const Words is_nan = Words(values != values);
  return simd::low_halves((nearest_even & ~is_nan) | (0x7FC0 & is_nan));
}

METALQ_INLINE Floats load_floats(const void* source, FloatType type) {
  if (type == FloatType::kFloat32) return simd::load<Floats>(source);
  const auto halves = simd::load<Halves>(source);
  if (type == FloatType::kFloat16) return simd::from_float16(halves);
  return Floats(__builtin_convertvector(halves, Words) << 16);
}

METALQ_INLINE void store_floats(void* target, FloatType type, Floats values) {
  if (type == FloatType::kFloat32) return simd::store(target, values);
  simd::store(target, type == FloatType::kFloat16 ? simd::to_float16(values) : to_bfloat16(values));
}

METALQ_INLINE Floats as_stored(Floats values, FloatType type) {
  uint8_t narrow[sizeof(Floats)];
  store_floats(narrow, type, values);
  return load_floats(narrow, type);
}

// The first `count` lanes, and zero in the others.
METALQ_INLINE Floats load_floats(const void* source, FloatType type, int count) {
  if (count == kLanes) return load_floats(source, type);
  uint8_t padded[sizeof(Floats)] = {};
  std::memcpy(padded, source, count * size_of(type));
  return load_floats(padded, type);
}

METALQ_INLINE void store_floats(void* target, FloatType type, Floats values, int count) {
  if (count == kLanes) return store_floats(target, type, values);
  uint8_t padded[sizeof(Floats)];
  store_floats(padded, type, values);
  std::memcpy(target, padded, count * size_of(type));
}

// Calls body(first, lanes) to cover `count` values. Only the last call has a partial vector.
template <class Body>
METALQ_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, kLanes);
  if (first < count) body(first, static_cast<int>(count - first));
}

inline void convert(const void* source, FloatType from, void* target, FloatType to, int64_t count) {
  for_each_vector(count, [&](int64_t i, int lanes) {
    const Floats values = load_floats(element(source, from, i), from, lanes);
    store_floats(element(target, to, i), to, values, lanes);
  });
}

}  // namespace metalq
