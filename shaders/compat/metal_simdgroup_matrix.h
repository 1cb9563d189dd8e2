// Metal's 8 x 8 matrices out of warp shuffles, so that the portable shaders run on any NVIDIA GPU.
// Lane l holds columns 2 * (l % 4) and the next of row l / 4.
#include <metal_stdlib>

namespace metal {

template <typename T, int ROWS, int COLUMNS>
struct simdgroup_matrix {
  static_assert(ROWS == 8 && COLUMNS == 8, "Metal has 8 x 8 matrices only");
  float pair[2];
};

inline ulong held_offset(uint i, ulong stride, ulong2 origin, bool transpose) {
  const uint row = threadIdx.x % 32 / 4;
  const uint column = threadIdx.x % 4 * 2 + i;
  return (origin.y + (transpose ? column : row)) * stride + origin.x + (transpose ? row : column);
}

template <typename T, int SIZE>
inline simdgroup_matrix<T, SIZE, SIZE> make_filled_simdgroup_matrix(T value) {
  return {{float(value), float(value)}};
}

template <typename T>
inline void simdgroup_load(
    simdgroup_matrix<T, 8, 8>& matrix, const T* from, ulong stride, ulong2 origin, bool transpose) {
  UNROLL for (uint i = 0; i < 2; ++i) {
    matrix.pair[i] = float(from[held_offset(i, stride, origin, transpose)]);
  }
}

template <typename T>
inline void simdgroup_store(
    simdgroup_matrix<T, 8, 8> matrix, T* to, ulong stride, ulong2 origin, bool transpose) {
  UNROLL for (uint i = 0; i < 2; ++i) {
    to[held_offset(i, stride, origin, transpose)] = T(matrix.pair[i]);
  }
}

template <typename T>
inline void simdgroup_multiply_accumulate(simdgroup_matrix<float, 8, 8>& result,
                                          simdgroup_matrix<T, 8, 8> left,
                                          simdgroup_matrix<T, 8, 8> right,
                                          simdgroup_matrix<float, 8, 8> sums) {
  const uint lane = threadIdx.x % 32;
  UNROLL for (uint k = 0; k < 8; ++k) {
    const float factor = __shfl_sync(WHOLE_WARP, left.pair[k % 2], lane / 4 * 4 + k / 2);
    UNROLL for (uint i = 0; i < 2; ++i) {
      sums.pair[i] += factor * __shfl_sync(WHOLE_WARP, right.pair[i], k * 4 + lane % 4);
    }
  }
  result = sums;
}

}  // namespace metal
