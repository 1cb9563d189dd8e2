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

// A column that calibration never excited still counts for a little, and a block of such columns
// counts evenly.
template <int kValues>
void normalise_importance(Floats* weights) {
  constexpr float kLeast = 1e-5f;
  const Floats per_peak = inverse(Run{weights, nullptr, kValues}.highest());
  for (int i = 0; i < kValues; ++i) {
    weights[i] = per_peak > 0 ? max(weights[i] * per_peak, splat(kLeast)) : splat(1.0f);
  }
}

template <int kValues>
class Panel {
 public:
  // The blocks from `first` on. Lanes beyond `lanes` repeat the last of them.
  Panel(const Matrix& matrix, int64_t first, int lanes) {
    const auto start = [=](int lane) { return (first + std::min(lane, lanes - 1)) * kValues; };
    if (lanes == kLanes) {
      transpose<kValues>(matrix.values + start(0), values_);
    } else {
      gather([&](int lane) { return matrix.values + start(lane); }, values_);
    }
    if (matrix.importance) {
      gather([&](int lane) { return matrix.importance + start(lane) % matrix.width; }, weights_);
      normalise_importance<kValues>(weights_);
    } else {
      guess_importance();
    }
  }

  Run run() const { return {values_, weights_, kValues}; }

 private:
  template <class BlockOfLane>
  static void gather(BlockOfLane block_of, Floats* out) {
    float blocks[kLanes * kValues];
    for (int lane = 0; lane < kLanes; ++lane) {
      std::copy_n(block_of(lane), kValues, blocks + lane * kValues);
    }
    transpose<kValues>(blocks, out);
  }

  // A model is most sensitive to its outliers, and to weights near zero, which is what training
  // leaves in the columns that meet huge activations. The weights follow SmolLM2's diagonal Fisher
  // information: about twice a block's mean below a quarter of its root mean square, about the
  // mean up to three times that, and 12 to 16 times the mean beyond four.
  void guess_importance() {
    // In units of the peak, because MXFP4's values may overflow when squared.
    const Floats per_peak = inverse(run().extreme());
    Floats squares[kValues], total{};
    for (int i = 0; i < kValues; ++i) {
      const Floats relative = values_[i] * per_peak;
      squares[i] = relative * relative;
      total += squares[i];
    }
    const Floats per_mean = divide(splat(float{kValues}), total);
    for (int i = 0; i < kValues; ++i) {
      const Floats square = squares[i] * per_mean;
      weights_[i] = 1 + 0.015f * square * square + 4 / (1 + 100 * square);
    }
  }

  Floats values_[kValues], weights_[kValues];
};

}  // namespace metalq::encoders
