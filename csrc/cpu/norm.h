// RMSNorm of one row, in float32.
#pragma once

#include <cmath>

#include "float_io.h"
#include "kernels.h"

namespace metalq {

inline double sum_of_squares(const void* x, FloatType type, int64_t width, float factor) {
  Floats sums = {};
  for_each_vector(width, [&](int64_t i, int lanes) {
    const Floats values = load_floats(element(x, type, i), type, lanes) * factor;
    sums = simd::multiply_add(values, values, sums);
  });
  double sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum / factor / factor;
}

inline float inverse_root_mean_square(const void* x, FloatType type, int64_t width, float eps) {
  double squares = sum_of_squares(x, type, width, 1);
  // A square can leave float32's range where the result does not.
  if (std::isinf(squares)) squares = sum_of_squares(x, type, width, 0x1p-80f);
  if (squares < 0x1p-80) squares = sum_of_squares(x, type, width, 0x1p80f);
  return static_cast<float>(1 / std::sqrt(squares / width + eps));
}

// The norm's weight has x's type.
inline void normalize(
    const void* x, FloatType type, const Norm& norm, void* out, FloatType out_type, int64_t width) {
  const float scale = inverse_root_mean_square(x, type, width, norm.eps);
  for_each_vector(width, [&](int64_t i, int lanes) {
    Floats weight = load_floats(element(norm.weight, type, i), type, lanes);
    if (norm.one_plus) weight += 1.0f;
    const Floats values = load_floats(element(x, type, i), type, lanes);
    store_floats(element(out, out_type, i), out_type, values * scale * weight, lanes);
  });
}

}  // namespace metalq
