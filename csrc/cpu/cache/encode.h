// From a rotated vector to its codes.
#pragma once

#include <cfloat>
#include <cmath>

#include "lane_math.h"

namespace metalq::kv {

struct Encoded {
  Ints codes;
  Floats levels;
};

METALQ_INLINE Encoded nearest_byte(Floats unit) {
  constexpr float kRounder = 0x1.8p23f;
  const Floats levels = choose(unit == unit, 127.0f * unit, Floats{}) + kRounder - kRounder;
  return {__builtin_convertvector(levels, Ints) + 128, levels};
}

// The levels may be in any order.
METALQ_INLINE Encoded nearest_centroid(const PackedCache& cache, Floats standard, int64_t first) {
  Encoded best{};
  Floats least = splat(INFINITY);
  NO_UNROLL for (int code = 0; code < kCacheLevels; ++code) {
    const Floats level = cache.per_coordinate
                             ? simd::load<Floats>(cache.centroids + code * cache.size + first)
                             : splat(cache.centroids[code]);
    const Floats distance = magnitude(standard - level);
    const Ints nearer = distance < least;
    best = {nearer ? splat(code) : best.codes, nearer ? level : best.levels};
    least = nearer ? distance : least;
  }
  return best;
}

// Returns the scale at which the levels have the vector's own norm. Overwrites `vector`.
METALQ_OUTLINE inline float encode(const PackedCache& cache,
                                   float* vector,
                                   int64_t row_bytes,
                                   uint8_t* codes) {
  const int64_t size = cache.size;
  Floats peaks{}, squares{}, level_squares{};
  for (int64_t i = 0; i < size; i += kLanes)
    peaks = larger(peaks, magnitude(simd::load<Floats>(vector + i)));
  // Dividing first keeps the squares in range.
  const float largest = largest_lane(peaks);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats unit = simd::load<Floats>(vector + i) / std::max(largest, FLT_MIN);
    simd::store(vector + i, unit);
    squares = multiply_add(unit, unit, squares);
  }
  const float norm = std::sqrt(sum_of_lanes(squares));
  const float to_standard = norm > 0 ? std::sqrt(static_cast<float>(size)) / norm : 0;

  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats unit = simd::load<Floats>(vector + i);
    const Encoded found =
        row_bytes == size ? nearest_byte(unit) : nearest_centroid(cache, unit * to_standard, i);
    level_squares = multiply_add(found.levels, found.levels, level_squares);
    if (row_bytes == size) {
      for (int lane = 0; lane < kLanes; ++lane) codes[i + lane] = found.codes[lane];
    } else {
      for (int lane = 0; lane < kLanes; lane += 2)
        codes[(i + lane) / 2] = found.codes[lane] | found.codes[lane + 1] << 4;
    }
  }
  return largest * (norm / std::max(std::sqrt(sum_of_lanes(level_squares)), FLT_MIN));
}

}  // namespace metalq::kv
