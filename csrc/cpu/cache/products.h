// The two products of attention. A tile of float rows shares each vector of levels.
#pragma once

#include <type_traits>

#include "levels.h"

namespace metalq::kv {

constexpr int kTileRows = 4;
// A tile's sums take half of the registers.
constexpr int kTileVectors = simd::kRegisters / 2 / kTileRows;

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
    const float* x, const Levels& given, int count, int64_t size, float* out, int64_t out_stride) {
  const Levels levels = given;
  Floats partial[kRows][kLanes];
  for (int lane = 0; lane < kLanes; lane += kTileVectors) {
    Floats sums[kRows][kTileVectors] = {};
    for (int64_t first = 0; first < size; first += kLanes) {
      Floats level[kTileVectors];
      UNROLL for (int i = 0; i < kTileVectors; ++i)
        level[i] = levels.at(std::min(lane + i, count - 1), first);
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats own = simd::load<Floats>(x + row * size + first);
        UNROLL for (int i = 0; i < kTileVectors; ++i)
          sums[row][i] = multiply_add(own, level[i], sums[row][i]);
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int i = 0; i < kTileVectors; ++i)
        partial[row][lane + i] = sums[row][i];
    }
  }
  for (int row = 0; row < kRows; ++row)
    simd::store(out + row * out_stride, sum_of_each(partial[row]));
}

// out[row][i] = x[row] . levels[i], for up to kLanes rows of levels. The last fills spare lanes.
template <class Levels>
void dot_rows(const float* x,
              int rows,
              const Levels& levels,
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
    Weights weights, const Levels& levels, int64_t first, int64_t size, float* out) {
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
METALQ_OUTLINE void mix_tile(Weights weights, const Levels& given, int64_t size, float* out) {
  const Levels levels = given;
  constexpr int kStep = kTileVectors * kLanes;
  int64_t first = 0;
  for (; first + kStep <= size; first += kStep)
    mix_columns<kRows, kTileVectors>(weights, levels, first, size, out);
  if constexpr (kStep > kHeadSizeStep) {
    for (; first < size; first += kLanes) mix_columns<kRows, 1>(weights, levels, first, size, out);
  }
}

// out += weights @ levels
template <class Levels>
void mix_rows(Weights weights, int rows, const Levels& levels, int64_t size, float* out) {
  for_each_tile(rows, [&](int row, auto height) {
    const Weights own{weights.data + row * weights.stride, weights.stride, weights.count};
    mix_tile<height()>(own, levels, size, out + row * size);
  });
}

// out = x @ matrix
inline void rotate(const float* x, int rows, const float* matrix, int64_t size, float* out) {
  std::fill_n(out, rows * size, 0.0f);
  mix_rows({x, size, size}, rows, FloatLevels{matrix, size}, size, out);
}

inline const void* row_of(
    const StridedRows& rows, FloatType type, int64_t batch, int64_t head, int64_t token) {
  return element(rows.data, type,
                 batch * rows.strides[0] + head * rows.strides[1] + token * rows.strides[2]);
}

}  // namespace metalq::kv
