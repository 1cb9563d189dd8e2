// A tile of float32 tokens, and its product with a panel of unquantised weights. A decoder here
// names its sixteen-bit type (kType) and widens the `first` and `second` value in a word.
#pragma once

#include "panel.h"
#include "parallel.h"
#include "scratch.h"
#include "tile.h"

namespace metalq {

class FloatTile final : public Tile {
 public:
  static constexpr int kStepValues = 8;  // one Quad
  using Step = std::array<float, kStepValues>;

  static int64_t token_bytes(int64_t width) { return width * sizeof(float); }

  FloatTile(int64_t width, int tokens)
      : whole_steps(width / kStepValues),
        tail_values(width % kStepValues),
        tokens(tokens),
        steps(divide_up(width, kStepValues) * tokens) {}

  void set_token(int token, const float* values) override {
    for (int64_t step = 0; step < whole_steps; ++step) {
      copy_step(values + step * kStepValues, kStepValues, steps[step * tokens + token]);
    }
    if (tail_values) {
      Step& tail = steps[whole_steps * tokens + token] = {};
      copy_step(values + whole_steps * kStepValues, tail_values, tail);
    }
  }

  const int64_t whole_steps;
  const int tail_values;
  const int tokens;
  Scratch<Step> steps;  // [steps, tokens], the order in which products read

 private:
  // The zero turns an infinity into NaN, as rounding does for the quantised formats.
  static METALQ_INLINE void copy_step(const float* __restrict values, int count, Step& step) {
    for (int k = 0; k < count; ++k) step[k] = values[k] + 0 * values[k];
  }
};

template <class Decoder>
class FloatProduct {
  using Step = FloatTile::Step;
  static constexpr int kStepValues = FloatTile::kStepValues;
  static constexpr int kStepBytes = 2 * kStepValues;

 public:
  static constexpr TileForm kForm = {};

  static void multiply(const Tile& tile, Panel panel, int panels, Floats* sums) {
    const auto& floats = static_cast<const FloatTile&>(tile);
    if (panels == 1) return multiply_panels<1>(floats, panel, sums);
    multiply_panels<Tile::kMaxPanels>(floats, panel, sums);
  }

 private:
  template <int kPanels>
  static void multiply_panels(const FloatTile& tile, Panel panel, Floats* __restrict sums) {
    const int tokens = tile.tokens;
    const Step* x = tile.steps.data();
    Prefetcher prefetcher(panel, kPanels);
    for (int64_t left = tile.whole_steps; left > 0; --left) {
      prefetcher.advance(kPanels * kStepBytes);
      accumulate<kPanels>(panel, x, tokens, sums);
      panel = panel.from(kStepBytes);
      x += tokens;
    }
    if (tile.tail_values) {
      constexpr int kRows = kPanels * kLanes;
      uint8_t zeros[kRows * kStepBytes] = {};
      accumulate<kPanels>(pad_panel(panel, kRows, 2 * tile.tail_values, zeros, kStepBytes), x,
                          tokens, sums);
    }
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
};

}  // namespace metalq
