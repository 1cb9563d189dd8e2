// One vector times a SIZE x SIZE matrix, by a whole threadgroup.
#include "common.h"

template <uint SIZE, uint SIMDGROUPS>
struct Rotation {
  enum : uint { STEPS = (SIZE + LANES - 1) / LANES, PART_FLOATS = SIMDGROUPS * SIZE };
  static_assert(SIZE % SIMDGROUPS == 0 && SIZE <= SIMDGROUPS * LANES, "a thread has a coordinate");

  // Each simdgroup hands in a share of a vector, whose coordinate lane + 32 * i is at sums[i].
  INLINE static void publish(const thread float* sums,
                             threadgroup float* parts,
                             uint simdgroup,
                             uint lane) {
    UNROLL for (uint i = 0; i < STEPS; ++i) {
      if (lane + i * LANES < SIZE) parts[simdgroup * SIZE + lane + i * LANES] = sums[i];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  INLINE static float total(const threadgroup float* parts, uint coordinate) {
    float sum = 0.0f;
    UNROLL for (uint s = 0; s < SIMDGROUPS; ++s) { sum += parts[s * SIZE + coordinate]; }
    return sum;
  }

  INLINE static void add_row(thread float* sums, float weight, const device float* row, uint lane) {
    UNROLL for (uint i = 0; i < STEPS; ++i) {
      sums[i] = fma(weight, row[min(lane + i * LANES, SIZE - 1)], sums[i]);
    }
  }

  // Thread d gives coordinate d. Afterwards `total` reads the result.
  INLINE static void apply(float own,
                           const device float* matrix,
                           threadgroup float* vector,
                           threadgroup float* parts,
                           uint simdgroup,
                           uint lane) {
    if (simdgroup * LANES + lane < SIZE) vector[simdgroup * LANES + lane] = own;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    float sums[STEPS];
    UNROLL for (uint i = 0; i < STEPS; ++i) { sums[i] = 0.0f; }
    UNROLL for (uint j = 0; j < SIZE; j += SIMDGROUPS) {
      add_row(sums, vector[j + simdgroup], matrix + (j + simdgroup) * SIZE, lane);
    }
    publish(sums, parts, simdgroup, lane);
  }
};
