// A tile of float32 tokens, and its product with a panel of unquantised weights. A decoder here
// names its sixteen-bit type (kType) and widens the `first` and `second` value in a word.
#pragma once

#include <memory>

#include "panel.h"
#include "parallel.h"
#include "tile.h"

namespace metalq {

template <class Decoder>
class FloatTile final : public Tile {
  static constexpr int kStepValues = 8;  // one Quad
  static constexpr int kStepBytes = 2 * kStepValues;
  using Step = std::array<float, kStepValues>;

 public:
  static int64_t row_bytes(int64_t width) { return 2 * width; }
  static int64_t token_bytes(int64_t width) { return width * sizeof(float); }

  FloatTile(int64_t width, int tokens)
      : whole_steps_(width / kStepValues),
        tail_values_(width % kStepValues),
        tokens_(tokens),
        steps_(new Step[divide_up(width, kStepValues) * tokens]) {}

  void set_token(int token, const float* values) override {
    for (int64_t step = 0; step < whole_steps_; ++step) {
      copy_step(values + step * kStepValues, kStepValues, steps_[step * tokens_ + token]);
    }
    if (tail_values_) {
      Step& tail = steps_[whole_steps_ * tokens_ + token] = {};
      copy_step(values + whole_steps_ * kStepValues, tail_values_, tail);
    }
  }

  void multiply(Panel panel, int panels, Floats* sums) const override {
    if (panels == 1) return multiply<1>(panel, sums);
    multiply<kMaxPanels>(panel, sums);
  }

 private:
  template <int kPanels>
  void multiply(Panel panel, Floats* __restrict sums) const {
    const int tokens = tokens_;
    const Step* x = steps_.get();
    Prefetcher prefetcher(panel, kPanels);
    for (int64_t left = whole_steps_; left > 0; --left) {
      prefetcher.advance(kPanels * kStepBytes);
      accumulate<kPanels>(panel, x, tokens, sums);
      panel = panel.from(kStepBytes);
      x += tokens;
    }
    if (tail_values_) {
      constexpr int kRows = kPanels * kLanes;
      uint8_t zeros[kRows * kStepBytes] = {};
      accumulate<kPanels>(pad_panel(panel, kRows, 2 * tail_values_, zeros, kStepBytes), x, tokens,
                          sums);
    }
  }

  // The zero turns an infinity into NaN, as rounding does for the quantised formats.
  static METALQ_INLINE void copy_step(const float* __restrict values, int count, Step& step) {
    for (int k = 0; k < count; ++k) step[k] = values[k] + 0 * values[k];
  }

  template <int kPanels>
  static METALQ_INLINE void accumulate(Panel panel,
                                       const Step* x,
                                       int tokens,
                                       Floats* __restrict sums) {
    Floats weights[kPanels][kStepValues];
    UNROLL for (int i = 0; i < kPanels; ++i) {
      const Quad pairs = panel.below(i).quad(0);
      UNROLL for (int word = 0; word < 4; ++word) {
        weights[i][2 * word] = Decoder::first(pairs[word]);
        weights[i][2 * word + 1] = Decoder::second(pairs[word]);
      }
    }
    for (int token = 0; token < tokens; ++token) {
      // Apart from the running sums, so that one step need not wait for the one before.
      Floats products[kPanels];
      UNROLL for (int k = 0; k < kStepValues; ++k) {
        const Floats value = simd::splat(x[token][k]);
        UNROLL for (int i = 0; i < kPanels; ++i) {
          products[i] =
              k ? simd::multiply_add(weights[i][k], value, products[i]) : weights[i][k] * value;
        }
      }
      UNROLL for (int i = 0; i < kPanels; ++i)
        sums[token * kPanels + i] += products[i];
    }
  }

  int64_t whole_steps_;
  int tail_values_;
  int tokens_;
  std::unique_ptr<Step[]> steps_;  // [steps, tokens], the order in which `multiply` reads
};

}  // namespace metalq
