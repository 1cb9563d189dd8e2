// The two products of attention. A tile of float rows shares each vector of levels.
#pragma once

#include <type_traits>

#include "levels.h"

namespace metalq::kv {

constexpr int kTileRows = 4;
// As many as the registers have room for beside a tile's sums.
template <int kRows>
constexpr int kVectorsFor = 4 * kRows <= simd::kRegisters / 2 ? 4 : 2;

// Calls body(first, height), with the height as a type, for tiles that cover `rows`.
template <class Body>
METALQ_INLINE void for_each_tile(int rows, Body body) {
  static_assert(kTileRows == 4);
  int first = 0;
  for (; first + 4 <= rows; first += 4) body(first, std::integral_constant<int, 4>());
  if (rows - first == 3) body(first, std::integral_constant<int, 3>());
  if (rows - first == 2) body(first, std::integral_constant<int, 2>());
  if (rows - first == 1) body(first, std::integral_constant<int, 1>());
}

template <int kRows, class Levels>
METALQ_OUTLINE void dot_tile(
    const float* x, Levels levels, int count, int64_t size, float* out, int64_t out_stride) {
  constexpr int kVectors = kVectorsFor<kRows>;
  Floats partial[kRows][kLanes];
  NO_UNROLL for (int lane = 0; lane < kLanes; lane += kVectors) {
    Floats sums[kRows][kVectors] = {};
    for (int64_t first = 0; first < size; first += kLanes) {
      Floats level[kVectors];
      UNROLL for (int i = 0; i < kVectors; ++i)
        level[i] = levels.at(std::min(lane + i, count - 1), first);
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats own = simd::load<Floats>(x + row * size + first);
        UNROLL for (int i = 0; i < kVectors; ++i)
          sums[row][i] = multiply_add(own, level[i], sums[row][i]);
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int i = 0; i < kVectors; ++i)
        partial[row][lane + i] = sums[row][i];
    }
  }
  NO_UNROLL for (int row = 0; row < kRows; ++row)
      simd::store(out + row * out_stride, sum_of_each(partial[row]));
}

// out[row][i] = x[row] . levels[i], for up to kLanes rows of levels. The last fills spare lanes.
template <class Levels>
METALQ_OUTLINE void dot_rows(const float* x,
                             int rows,
                             Levels levels,
                             int count,
                             int64_t size,
                             float* out,
                             int64_t out_stride) {
  for_each_tile(rows, [&](int row, auto height) {
    dot_tile<height()>(x + row * size, levels, count, size, out + row * out_stride, out_stride);
  });
}

struct Weights {
  const float* data;  // [rows, stride]
  int64_t stride;
  int64_t count;  // of each row's that are used
};

template <int kRows, int kVectors, class Levels>
METALQ_INLINE void mix_columns(
    Weights weights, Levels levels, int64_t first, int64_t size, float* out) {
  Floats sums[kRows][kVectors] = {};
  for (int64_t term = 0; term < weights.count; ++term) {
    Floats level[kVectors];
    UNROLL for (int i = 0; i < kVectors; ++i)
      level[i] = levels.at(term, first + i * kLanes);
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats weight = splat(weights.data[row * weights.stride + term]);
      UNROLL for (int i = 0; i < kVectors; ++i)
        sums[row][i] = multiply_add(weight, level[i], sums[row][i]);
    }
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int i = 0; i < kVectors; ++i) {
      float* target = out + row * size + first + i * kLanes;
      simd::store(target, simd::load<Floats>(target) + sums[row][i]);
    }
  }
}

template <int kRows, class Levels>
METALQ_OUTLINE void mix_tile(Weights weights, Levels levels, int64_t size, float* out) {
  constexpr int kVectors = kVectorsFor<kRows>, kStep = kVectors * kLanes;
  int64_t first = 0;
  for (; first + kStep <= size; first += kStep)
    mix_columns<kRows, kVectors>(weights, levels, first, size, out);
  if constexpr (kStep > kHeadSizeStep) {
    for (; first < size; first += kLanes) mix_columns<kRows, 1>(weights, levels, first, size, out);
  }
}

// out += weights @ levels
template <class Levels>
METALQ_OUTLINE void mix_rows(Weights weights, int rows, Levels levels, int64_t size, float* out) {
  for_each_tile(rows, [&](int row, auto height) {
    const Weights own{weights.data + row * weights.stride, weights.stride, weights.count};
    mix_tile<height()>(own, levels, size, out + row * size);
  });
}

// out = x @ matrix
METALQ_OUTLINE inline void rotate(
    const float* x, int rows, const float* matrix, int64_t size, float* out) {
  std::fill_n(out, rows * size, 0.0f);
  mix_rows({x, size, size}, rows, FloatLevels{matrix, size}, size, out);
}

inline const void* row_of(
    const StridedRows& rows, FloatType type, int64_t batch, int64_t head, int64_t token) {
  return element(rows.data, type,
                 batch * rows.strides[0] + head * rows.strides[1] + token * rows.strides[2]);
}

}  // namespace metalq::kv
