// A simdgroup's sums as the tensor cores hold them when the weights are the left operand, and their
// way out through threadgroup memory.
#include "tile_shape.h"

template <typename Shape>
struct FragmentSums {
  enum : uint {
    STRIP_STRIDE = Shape::SIMD_ROWS + 4,
    WORDS = Shape::SIMD_TOKENS * STRIP_STRIDE / 4,
  };

  // For each 16 rows x 8 tokens, rows lane / 4 and 8 + lane / 4 of two tokens.
  float parts[Shape::SIMD_ROWS / 16][Shape::SIMD_TOKENS / 8][4] = {};

  // Every thread of the threadgroup must call this.
  void publish(uint4* own_words, uint lane) const {
    float* out = reinterpret_cast<float*>(own_words) + lane % 4 * 2 * STRIP_STRIDE + lane / 4;
    UNROLL for (uint r = 0; r < Shape::SIMD_ROWS / 8; ++r) {
      UNROLL for (uint t = 0; t < Shape::SIMD_TOKENS / 4; ++t) {
        out[(t / 2 * 8 + t % 2) * STRIP_STRIDE + 8 * r] = parts[r / 2][t / 2][r % 2 * 2 + t % 2];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // The first sharer adds the others' sums to its own, in a fixed order. Simdgroups published
  // theirs SPACING words apart.
  template <uint SPACING>
  static const float* strip(uint index, uint4* staging, uint simdgroup, uint lane) {
    float* own = reinterpret_cast<float*>(staging + simdgroup * SPACING) + 8 * index * STRIP_STRIDE;
    UNROLL for (uint i = 0; Shape::SHARERS > 1 && i < 8 * Shape::SIMD_ROWS; i += LANES) {
      float* sum =
          own + (i + lane) / Shape::SIMD_ROWS * STRIP_STRIDE + (i + lane) % Shape::SIMD_ROWS;
      UNROLL for (uint s = 1; s < Shape::SHARERS; ++s) {
        *sum += sum[s * Shape::SIMDGROUPS * SPACING * 4];
      }
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    return own;
  }
};
