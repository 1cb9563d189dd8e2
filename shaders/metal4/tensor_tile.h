// What the two products on Metal 4's matmul2d share. docs/internals.md has their rules.
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
#include <metal_tensor>

#include "tile_shape.h"

template <typename Shape>
struct TensorTile {
  static_assert(Shape::DEPTH == GROUP_VALUES,
                "a static K reads past the edge, so a step is a group");
  // sums += tokens[SIMD_TOKENS, 32] * weights[SIMD_ROWS, 32]^T, at full precision.
  using Multiply = mpp::tensor_ops::matmul2d<
      mpp::tensor_ops::matmul2d_descriptor(
          Shape::SIMD_TOKENS,
          Shape::SIMD_ROWS,
          GROUP_VALUES,
          false,
          true,
          false,
          mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate),
      execution_simdgroup>;
  // A cooperative tensor lives only in the function that made it, so the sums wait in memory.
  struct Sums {};
  enum : uint { SUM_WORDS = Shape::TOKENS * Shape::ROWS / 4 };

  INLINE static threadgroup float* strip(threadgroup uint4* staging, uint simdgroup, uint index) {
    return reinterpret_cast<threadgroup float*>(staging) +
           (simdgroup * Shape::SIMD_TOKENS + 8 * index) * Shape::SIMD_ROWS;
  }

  template <typename Destination>
  INLINE static void clear(thread Destination& sums) {
    UNROLL for (uint16_t i = 0; i < sums.get_capacity(); ++i) { sums[i] = 0.0f; }
  }

  template <typename Destination>
  INLINE static void store(thread Destination& sums, threadgroup uint4* staging, uint simdgroup) {
    threadgroup float* out = strip(staging, simdgroup, 0);
    UNROLL for (uint16_t i = 0; i < sums.get_capacity(); ++i) {
      const auto index = sums.get_multidimensional_index(i);
      out[uint(index[1]) * Shape::SIMD_ROWS + uint(index[0])] = sums[i];
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
};
