// The product of a tile of rounded tokens with panels of quantised weights.
#pragma once

#include <type_traits>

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
class IntegerProduct {
  using Run = typename Decoder::Run;
  using Runs = RunProduct<Run, code_bound<Decoder>()>;
  using Rounded = RoundedTile<Run::kGroups>;
  static constexpr int kRuns = kBlockRuns<Decoder>;
  static constexpr int kRunBytes = divide_up(Decoder::kBlockBytes, kRuns);
  // By row, what a block's runs share is spilled more often, unless there are many registers.
  static constexpr bool kGoesByRow =
      std::is_constructible_v<Decoder, Panel, Order> && (kRuns == 1 || simd::kRegisters >= 32);
  static constexpr Order kOneTokenOrder = kGoesByRow ? Order::kByRow : Order::kByLane;
  static_assert(kRuns <= kMostBlockRuns);

 public:
  static constexpr TileForm kForm = {Run::kGroups, kCodeShift<Decoder>};

  static void multiply(const Tile& tile, Panel panel, int panels, Floats* sums) {
    const auto& rounded = static_cast<const Rounded&>(tile);
    if (rounded.activations().tokens == 1) {
      *sums = multiply_one_token(rounded, panel, *sums);
    } else if (panels == 1) {
      multiply_tokens<1>(rounded, panel, sums);
    } else {
      multiply_tokens<Tile::kMaxPanels>(rounded, panel, sums);
    }
  }

 private:
  // The sum stays in a register, and each run is multiplied as it is decoded.
  static Floats multiply_one_token(const Rounded& tile, Panel panel, Floats sum) {
    auto x = tile.activations();
    x.tokens = 1;  // now a constant
    Prefetcher prefetcher(panel, 1);
    for (int64_t left = tile.runs() / kRuns; left > 0; --left) {
      // With few registers, keeping a run in case it has a correction would spill some every time.
      if (kRuns == 1 && simd::kRegisters < 32 && !*x.corrected) {
        Panel own = panel;
        asm("" : "+r"(own.first));  // or the compiler would decode before the branch after all
        sum = add_block<false>(own, x, prefetcher, sum);
      } else {
        sum = add_block<true>(panel, x, prefetcher, sum);
      }
      x.advance(kRuns);
      panel = panel.from(Decoder::kBlockBytes);
    }
    return sum;
  }

  static METALQ_INLINE Decoder decoder_for_one_token(Panel panel) {
    if constexpr (kGoesByRow) {
      return Decoder(panel, Order::kByRow);
    } else {
      return Decoder(panel);
    }
  }

  template <bool kMayCorrect>
  static METALQ_INLINE Floats
  add_block(Panel panel, typename Runs::Activations x, Prefetcher& prefetcher, Floats sum) {
    Decoder block = decoder_for_one_token(panel);
    UNROLL for (int index = 0; index < kRuns; ++index) {
      prefetcher.advance(kRunBytes);
      const Run weights = shifted_run(block, index);
      sum = Runs::template add<kOneTokenOrder>(weights, x.rounded[index], sum);
      if (kMayCorrect && x.corrected[index]) {
        sum = Runs::template add<kOneTokenOrder>(weights, x.corrections[index], sum);
      }
    }
    return sum;
  }

  template <int kPanels>
  static void multiply_tokens(const Rounded& tile, Panel panel, Floats* __restrict sums) {
    auto x = tile.activations();
    Prefetcher prefetcher(panel, kPanels);
    for (int64_t left = tile.runs() / kRuns; left > 0; --left) {
      if constexpr (kRuns == 1) {
        prefetcher.advance(kPanels * kRunBytes);
        Run weights[kPanels];
        UNROLL for (int i = 0; i < kPanels; ++i) {
          Decoder block(panel.below(i));
          weights[i] = shifted_run(block, 0);
        }
        Runs::add_tokens(weights, x, sums);
      } else {
        // Through memory, because a copy of the token loops for every run is slow to compile.
        Run blocks[kPanels][kMostBlockRuns];
        for (int i = 0; i < kPanels; ++i) decode_runs<Decoder>(panel.below(i), blocks[i]);
        Runs::template add_block<kPanels>(blocks, kRuns, x, prefetcher, kRunBytes, sums);
      }
      x.advance(kRuns);
      panel = panel.from(Decoder::kBlockBytes);
    }
  }
};

// For rows of Decoder's blocks that are followed by a scale.
template <class Decoder>
struct RowScaledProduct {
  static constexpr TileForm kForm = IntegerProduct<Decoder>::kForm;

  static void multiply(const Tile& tile, Panel panel, int panels, Floats* sums) {
    IntegerProduct<Decoder>::multiply(tile, panel, panels, sums);
    const auto& rounded = static_cast<const RoundedTile<Decoder::Run::kGroups>&>(tile);
    const Panel tails = panel.from(rounded.runs() / kBlockRuns<Decoder> * Decoder::kBlockBytes);
    for (int i = 0; i < panels; ++i) {
      Floats scales{};
      for (int lane = 0; lane < kLanes; ++lane)
        scales[lane] = simd::load<float>(tails.below(i).first + lane * tails.stride);
      for (int token = 0; token < rounded.activations().tokens; ++token)
        sums[token * panels + i] *= scales;
    }
  }
};

}  // namespace metalq
