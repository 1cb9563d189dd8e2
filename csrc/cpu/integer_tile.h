// The product of a tile of rounded tokens with panels of quantised weights.
#pragma once

#include "decode_runs.h"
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
  static_assert(kStretchRuns % kRuns == 0);

 public:
  static int64_t row_bytes(int64_t width) {
    return width / Decoder::kBlockValues * Decoder::kBlockBytes;
  }

  IntegerTile(int64_t width, int tokens)
      : RoundedTile<Run::kGroups>(width, tokens, kCodeShift<Decoder>) {}

  void multiply(Panel panel, int panels, Floats* sums) const override {
    if (this->activations().tokens > 1) return multiply_stretches(panel, panels, sums);
    *sums = multiply_one_token(panel, *sums);
  }

 private:
  // With one token, a run's trip through memory would cost as much as its product.
  Floats multiply_one_token(Panel panel, Floats sum) const {
    auto x = this->activations();
    x.tokens = 1;  // now a constant
    Prefetcher prefetcher(panel, 1);
    const auto add = [&](const Run& run) METALQ_INLINE_LAMBDA {
      sum = Product::add(run, *x.rounded, sum);
      if (x.corrected_tokens()) sum = Product::add(run, *x.corrections, sum);
      x.advance(1);
    };
    for (int64_t left = this->runs() / kRuns; left > 0; --left) {
      decode_block<Decoder>(panel, prefetcher, add);
      panel = panel.from(Decoder::kBlockBytes);
    }
    return sum;
  }

  void multiply_stretches(Panel panel, int panels, Floats* sums) const {
    auto x = this->activations();
    Prefetcher prefetcher(panel, panels);
    Run stretches[Tile::kMaxPanels][kStretchRuns];
    for (int64_t left = this->runs(); left > 0; left -= kStretchRuns) {
      const int runs = std::min<int64_t>(left, kStretchRuns), blocks = runs / kRuns;
      for (int i = 0; i < panels; ++i) {
        decode_runs<Decoder>(panel.below(i), blocks, prefetcher, stretches[i]);
      }
      if (panels == 1) {
        Product::template add_stretch<1>(stretches, runs, x, sums);
      } else {
        Product::template add_stretch<Tile::kMaxPanels>(stretches, runs, x, sums);
      }
      x.advance(runs);
      panel = panel.from(blocks * Decoder::kBlockBytes);
    }
  }
};

}  // namespace metalq
