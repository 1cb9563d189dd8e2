// One simdgroup's TOKENS x ROWS of float sums, on simdgroup matrices.
#include <metal_simdgroup_matrix>

#include "common.h"

template <typename Element, uint TOKENS, uint ROWS>
struct MatrixTile {
  struct Sums {
    simdgroup_matrix<float, 8, 8> parts[TOKENS / 8][ROWS / 8];
  };

  INLINE static void clear(thread Sums& sums) {
    UNROLL for (uint t = 0; t < TOKENS / 8; ++t) {
      UNROLL for (uint r = 0; r < ROWS / 8; ++r) {
        sums.parts[t][r] = make_filled_simdgroup_matrix<float, 8>(0.0f);
      }
    }
  }

  // sums += x[TOKENS, DEPTH] * weights[ROWS, DEPTH]^T, for the first `live` tokens. Their rows are
  // STRIDE and PITCH elements apart. With BY_DEPTH, the weights lie as [DEPTH, ROWS].
  template <uint DEPTH, uint STRIDE, uint PITCH = STRIDE, bool BY_DEPTH = false>
  INLINE static void multiply_add(thread Sums& sums,
                                  const threadgroup Element* x,
                                  const threadgroup Element* weights,
                                  uint live,
                                  uint) {
    if (live == 0) return;
    UNROLL for (uint k = 0; k < DEPTH; k += 8) {
      simdgroup_matrix<Element, 8, 8> left[TOKENS / 8];
      UNROLL for (uint t = 0; t < TOKENS / 8; ++t) {
        if (t >= LIVE_STEP / 8 && 8 * t >= live) continue;
        simdgroup_load(left[t], x + 8 * t * STRIDE + k, STRIDE, ulong2(0, 0), false);
      }
      UNROLL for (uint r = 0; r < ROWS / 8; ++r) {
        simdgroup_matrix<Element, 8, 8> right;
        const uint start = BY_DEPTH ? k * PITCH + 8 * r : 8 * r * PITCH + k;
        simdgroup_load(right, weights + start, PITCH, ulong2(0, 0), !BY_DEPTH);
        UNROLL for (uint t = 0; t < TOKENS / 8; ++t) {
          if (t >= LIVE_STEP / 8 && 8 * t >= live) continue;
          simdgroup_multiply_accumulate(sums.parts[t][r], left[t], right, sums.parts[t][r]);
        }
      }
    }
  }

  // Multiplies each token's sums by its factor. Each eight have theirs as a diagonal matrix.
  INLINE static void scale(thread Sums& sums, const threadgroup float* diagonals, uint) {
    UNROLL for (uint t = 0; t < TOKENS / 8; ++t) {
      simdgroup_matrix<float, 8, 8> factors;
      simdgroup_load(factors, diagonals + 64 * t, 8, ulong2(0, 0), false);
      UNROLL for (uint r = 0; r < ROWS / 8; ++r) {
        const simdgroup_matrix<float, 8, 8> before = sums.parts[t][r];
        simdgroup_multiply_accumulate(sums.parts[t][r], factors, before,
                                      make_filled_simdgroup_matrix<float, 8>(0.0f));
      }
    }
  }

  // Writes the eight tokens from 8 * strip to out[8, ROWS], with STRIDE floats to a token.
  template <uint STRIDE>
  INLINE static void store_strip(thread Sums& sums, uint strip, threadgroup float* out, uint) {
    UNROLL for (uint r = 0; r < ROWS / 8; ++r) {
      simdgroup_store(sums.parts[strip][r], out + 8 * r, STRIDE, ulong2(0, 0), false);
    }
  }
};
