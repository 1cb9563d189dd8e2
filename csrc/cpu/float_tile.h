// A tile of float32 tokens, and its product with a panel of unquantised weights. A decoder here
// names its sixteen-bit type (kType) and widens the `first` and `second` value in a word.
#pragma once

#include <memory>

#include "panel.h"
#include "parallel.h"

namespace metalq {

template <class Decoder>
class FloatTile {
  static constexpr int kStepValues = simd::kRegisters / 2;  // weights held in registers at a time
  static constexpr int kStepBytes = 2 * kStepValues;
  using Step = std::array<float, kStepValues>;

 public:
  static constexpr int kMaxTokens = 64;

  static int64_t row_bytes(int64_t width) { return 2 * width; }
  static int64_t token_bytes(int64_t width) { return width * sizeof(float); }

  FloatTile(int64_t width, int tokens)
      : whole_steps_(width / kStepValues),
        tail_values_(width % kStepValues),
        tokens_(tokens),
        steps_(new Step[divide_up(width, kStepValues) * tokens]) {}

  // Threads may set different tokens at once.
  void set_token(int token, const float* values) {
    for (int64_t step = 0; step < whole_steps_; ++step) {
      steps_[step * tokens_ + token] = simd::load<Step>(values + step * kStepValues);
    }
    if (tail_values_) {
      Step& tail = steps_[whole_steps_ * tokens_ + token] = {};
      std::copy_n(values + whole_steps_ * kStepValues, tail_values_, tail.begin());
    }
  }

  // Adds each token's product with the panel to sums[token].
  void multiply(Panel panel, Floats* __restrict sums) const {
    const int tokens = tokens_;
    const Step* x = steps_.get();
    Prefetcher prefetcher(panel);
    for (int64_t steps = whole_steps_; steps > 0; --steps) {
      prefetcher.advance<kStepBytes>();
      accumulate(panel, x, tokens, sums);
      panel = panel.from(kStepBytes);
      x += tokens;
    }
    if (tail_values_) {
      uint8_t zeros[kLanes * kStepBytes] = {};
      accumulate(pad_panel(panel, kLanes, 2 * tail_values_, zeros, kStepBytes), x, tokens, sums);
    }
  }

 private:
  static METALQ_INLINE void accumulate(Panel panel,
                                       const Step* x,
                                       int tokens,
                                       Floats* __restrict sums) {
    Floats weights[kStepValues];
    UNROLL
    for (int first = 0; first < kStepValues; first += 8) {
      const Quad pairs = panel.quad(2 * first);
      UNROLL
      for (int word = 0; word < 4; ++word) {
        weights[first + 2 * word] = Decoder::first(pairs[word]);
        weights[first + 2 * word + 1] = Decoder::second(pairs[word]);
      }
    }
    for (int token = 0; token < tokens; ++token) {
      // Two short chains, apart from the running sum, so that few instructions wait on each other.
      Floats even = weights[0] * x[token][0], odd = weights[1] * x[token][1];
      UNROLL
      for (int i = 2; i < kStepValues; i += 2) {
        even = simd::multiply_add(weights[i], simd::splat(x[token][i]), even);
        odd = simd::multiply_add(weights[i + 1], simd::splat(x[token][i + 1]), odd);
      }
      sums[token] += even + odd;
    }
  }

  int64_t whole_steps_;
  int tail_values_;
  int tokens_;
  std::unique_ptr<Step[]> steps_;  // [steps, tokens], the order in which `multiply` reads
};

}  // namespace metalq
