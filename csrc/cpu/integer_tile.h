// The product of a tile of rounded tokens with panels of quantised weights.
#pragma once

#include "decode_runs.h"
#include "parallel.h"
#include "run_product.h"

namespace metalq {

// The largest magnitude of a shifted code, rounded up to whole bits so that formats share products.
template <class Decoder>
constexpr int code_bound() {
  const int shift = kCodeShift<Decoder>, for_sign = simd::kUnsignedCodes ? 0 : 1;
  const int largest = std::max(Decoder::kMaxCode + shift, -(Decoder::kMinCode + shift));
  int ones = 15;
  while (ones + for_sign < largest) ones = 2 * ones + 1;
  return ones + for_sign;
}

template <class Decoder>
class IntegerTile final : public RoundedTile<Decoder::Run::kGroups> {
  using Run = typename Decoder::Run;
  using Product = RunProduct<Run, code_bound<Decoder>()>;
  static constexpr int kRuns = kBlockRuns<Decoder>;
  static constexpr int kRunBytes = divide_up(Decoder::kBlockBytes, kRuns);
  static_assert(kRuns <= kMostBlockRuns);

 public:
  static int64_t row_bytes(int64_t width) {
    return width / Decoder::kBlockValues * Decoder::kBlockBytes;
  }

  IntegerTile(int64_t width, int tokens)
      : RoundedTile<Run::kGroups>(width, tokens, kCodeShift<Decoder>) {}

  void multiply(Panel panel, int panels, Floats* sums) const override {
    if (this->activations().tokens == 1) {
      *sums = multiply_one_token(panel, *sums);
    } else if (panels == 1) {
      multiply_tokens<1>(panel, sums);
    } else {
      multiply_tokens<Tile::kMaxPanels>(panel, sums);
    }
  }

 private:
  // The sum stays in a register, and each run is multiplied as it is decoded.
  Floats multiply_one_token(Panel panel, Floats sum) const {
    auto x = this->activations();
    x.tokens = 1;  // now a constant
    Prefetcher prefetcher(panel, 1);
    for (int64_t left = this->runs() / kRuns; left > 0; --left) {
      Decoder block(panel);
      UNROLL for (int index = 0; index < kRuns; ++index) {
        prefetcher.advance(kRunBytes);
        const Run weights = shifted_run(block, index);
        sum = Product::add(weights, *x.rounded, sum);
        if (*x.corrected) sum = Product::add(weights, *x.corrections, sum);
        x.advance(1);
      }
      panel = panel.from(Decoder::kBlockBytes);
    }
    return sum;
  }

  template <int kPanels>
  void multiply_tokens(Panel panel, Floats* __restrict sums) const {
    auto x = this->activations();
    Prefetcher prefetcher(panel, kPanels);
    for (int64_t left = this->runs() / kRuns; left > 0; --left) {
      if constexpr (kRuns == 1) {
        prefetcher.advance(kPanels * kRunBytes);
        Run weights[kPanels];
        UNROLL for (int i = 0; i < kPanels; ++i) {
          Decoder block(panel.below(i));
          weights[i] = shifted_run(block, 0);
        }
        Product::add_tokens(weights, x, sums);
      } else {
        // Through memory, because a copy of the token loops for every run is slow to compile.
        Run blocks[kPanels][kMostBlockRuns];
        for (int i = 0; i < kPanels; ++i) decode_runs<Decoder>(panel.below(i), blocks[i]);
        Product::template add_block<kPanels>(blocks, kRuns, x, prefetcher, kRunBytes, sums);
      }
      x.advance(kRuns);
      panel = panel.from(Decoder::kBlockBytes);
    }
  }
};

}  // namespace metalq
