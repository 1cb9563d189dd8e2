// Barriers and simd operations.
#pragma once

#include "metal_maths.h"

// A last parameter that takes the line of the call, for reports.
#define METAL_SIM_LINE metal_sim::Line line = metal_sim::Line(__builtin_LINE())

// For code that reads only the scheduler's memory, where checks would just cost time.
#define METAL_SIM_UNCHECKED __attribute__((no_sanitize("address", "undefined")))

// Metal's simd operations take neither bfloat nor 64-bit integers.
#define METAL_SIM_CROSSES_LANES(T) \
  ((METAL_SIM_IS_REAL(T) || METAL_SIM_IS_INTEGER(T)) && sizeof(metal_sim::Element<T>) <= 4)

namespace metal_sim {

template <typename T>
const thread Exchange& exchange(Operation operation, Line line, T value) {
  union {
    Word words[2];
    T value;
  } bits = {};
  bits.value = value;
  return *(const thread Exchange*)metal_sim_exchange(operation, line, bits.words[0], bits.words[1]);
}

template <typename T>
METAL_SIM_UNCHECKED T value_of(const thread Exchange& all, unsigned lane) {
  return *(const thread T*)all.values[lane];
}

// A tree, as on a GPU. Adding in sequence would lose more precision than any GPU does.
template <typename T>
METAL_SIM_UNCHECKED T sum(const thread Exchange& all) {
  T sums[kLanes];
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    sums[lane] = lane < all.lanes ? value_of<T>(all, lane) : T(0);
  }
  for (unsigned width = kLanes / 2; width > 0; width /= 2) {
    for (unsigned lane = 0; lane < width; ++lane) sums[lane] += sums[lane + width];
  }
  return sums[0];
}

}  // namespace metal_sim

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };

constexpr mem_flags operator|(mem_flags a, mem_flags b) {
  return mem_flags(int(a) | int(b));
}

inline void threadgroup_barrier(mem_flags flags, METAL_SIM_LINE) {
  metal_sim_barrier(metal_sim::Operation::kThreadgroupBarrier, line,
                    int(flags) & int(mem_flags::mem_threadgroup));
}

inline void simdgroup_barrier(mem_flags flags, METAL_SIM_LINE) {
  metal_sim_barrier(metal_sim::Operation::kSimdgroupBarrier, line,
                    int(flags) & int(mem_flags::mem_threadgroup));
}

template <typename T>
metal_sim::Require<METAL_SIM_CROSSES_LANES(T), T> simd_sum(T value, METAL_SIM_LINE) {
  return metal_sim::sum<T>(metal_sim::exchange(metal_sim::Operation::kSimdSum, line, value));
}

template <typename T>
metal_sim::Require<METAL_SIM_CROSSES_LANES(T), T> simd_max(T value, METAL_SIM_LINE) {
  const thread auto& all = metal_sim::exchange(metal_sim::Operation::kSimdMax, line, value);
  T largest = metal_sim::value_of<T>(all, 0);
  for (unsigned lane = 1; lane < all.lanes; ++lane) {
    largest = max(largest, metal_sim::value_of<T>(all, lane));
  }
  return largest;
}

template <typename T>
metal_sim::Require<METAL_SIM_CROSSES_LANES(T), T> simd_shuffle_xor(T value,
                                                                   ushort mask,
                                                                   METAL_SIM_LINE) {
  const auto operation = metal_sim::Operation::kSimdShuffleXor;
  metal_sim_uniform(operation, line, mask, 0);
  const thread auto& all = metal_sim::exchange(operation, line, value);
  const unsigned source = metal_sim_lane() ^ mask;
  if (source < all.lanes) return metal_sim::value_of<T>(all, source);
  // Undefined in Metal.
  __builtin_memset(&value, 0xFF, sizeof value);
  return value;
}

}  // namespace metal
