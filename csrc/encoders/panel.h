// Reads one block into each lane, and decides how much the error of each value counts.
#pragma once

#include <algorithm>

#include "run.h"

namespace metalq::encoders {

struct Matrix {
  const float* values;
  int64_t rows, width;
  const float* importance;  // one for each column, or null
};

template <int kValues>
class Panel {
 public:
  // The blocks from `first` on. Lanes beyond `lanes` repeat the last of them.
  Panel(const Matrix& matrix, int64_t first, int lanes) {
    const auto start = [=](int lane) { return (first + std::min(lane, lanes - 1)) * kValues; };
    if (lanes == kLanes) {
      transpose(matrix.values + start(0), values_);
    } else {
      gather([&](int lane) { return matrix.values + start(lane); }, values_);
    }
    if (matrix.importance) {
      gather([&](int lane) { return matrix.importance + start(lane) % matrix.width; }, weights_);
      normalise_importance();
    } else {
      std::fill_n(weights_, kValues, splat(1.0f));
    }
  }

  Run run() const { return {values_, weights_, kValues}; }

 private:
  static void transpose(const float* blocks, Floats* out) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(blocks);
    for (int i = 0; i < kValues; i += 4) {
      const simd::Quad quad = simd::load_quad(bytes + i * sizeof(float), kValues * sizeof(float));
      for (int j = 0; j < 4; ++j) out[i + j] = Floats(quad[j]);
    }
  }

  template <class BlockOfLane>
  static void gather(BlockOfLane block_of, Floats* out) {
    float blocks[kLanes * kValues];
    for (int lane = 0; lane < kLanes; ++lane) {
      std::copy_n(block_of(lane), kValues, blocks + lane * kValues);
    }
    transpose(blocks, out);
  }

  // A column that calibration never excited still counts for a little.
  void normalise_importance() {
    constexpr float kLeast = 1e-5f;
    const Floats per_peak = inverse(Run{weights_, nullptr, kValues}.highest());
    for (Floats& weight : weights_) weight = max(weight * per_peak, splat(kLeast));
  }

  Floats values_[kValues], weights_[kValues];
};

}  // namespace metalq::encoders
