// The product of a tile of rounded tokens with panels of quantised weights.
#pragma once

#include <type_traits>

#include "decode_runs.h"
#include "parallel.h"
#include "wide_product.h"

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

// Codes from 0 to 31 are too large for short sums, unless their middle moves into the offset.
template <class Decoder>
struct Centred : Decoder {
  using Decoder::Decoder;
  static constexpr int kMinCode = -16, kMaxCode = 15;

  METALQ_INLINE typename Decoder::Run run(int index) {
    static_assert(Decoder::Run::kHasOffset && Decoder::Run::kGroups == 1);
    typename Decoder::Run run = Decoder::run(index);
    UNROLL for (int word = 0; word < kRunWords; ++word)
      run.codes[word] -= 16;
    run.offset[0] = simd::multiply_add(run.scale[0], simd::splat(16.0f), run.offset[0]);
    return run;
  }
};

template <class Format>
class IntegerProduct {
  static constexpr bool kIsCentred =
      simd::kHasShortSums && Format::kMinCode == 0 && Format::kMaxCode == 31;
  using Decoder = std::conditional_t<kIsCentred, Centred<Format>, Format>;
  using Run = typename Decoder::Run;
  using Runs = RunProduct<Run, code_bound<Decoder>(), kCodeShift<Decoder>>;
  using Wide = WideProduct<Run, code_bound<Decoder>(), kCodeShift<Decoder>>;
  using Rounded = RoundedTile<Run::kGroups>;
  static constexpr int kRuns = kBlockRuns<Decoder>;
  static constexpr int kRunBytes = divide_up(Decoder::kBlockBytes, kRuns);
  static constexpr bool kGoesByRow = std::is_constructible_v<Decoder, Panel, Order>;
  static constexpr Order kOneTokenOrder = kGoesByRow ? Order::kByRow : Order::kByLane;
  // With an offset, or Q2_0's two runs from one load, what waits would not stay in registers.
  static constexpr bool kFinishesLate = simd::kShortSighted && !Run::kHasOffset && kRuns != 2;
  static_assert(kMostBlockRuns % kRuns == 0);
  // The tile knows only the smallest code.
  static_assert(!Runs::kShort || have_short_sums(Decoder::kMaxCode, Run::kGroups));

 public:
  static constexpr TileForm kForm = {Run::kGroups, kCodeShift<Decoder>};

  static void multiply(const Tile& tile, Panel panel, int panels, Floats* sums) {
    const auto& rounded = static_cast<const Rounded&>(tile);
    if (rounded.activations().tokens == 1) {
      *sums = multiply_one_token(rounded, panel, *sums);
    } else if (panels == 1) {
      multiply_tokens<1>(rounded, panel, sums);
    } else if constexpr (simd::kHasShortSums) {
      multiply_wide(rounded, panel, sums);
    } else {
      multiply_tokens<Tile::kMaxPanels>(rounded, panel, sums);
    }
  }

 private:
  // A run whose dot products have yet to be scaled and added. At first it adds nothing.
  struct Unfinished {
    static constexpr typename Runs::Rounded kZeros{};
    typename Runs::Dots dots{};
    Run weights{};
    const typename Runs::Rounded* x = &kZeros;

    METALQ_INLINE Floats add_to(Floats sum) const { return Runs::add_dots(dots, weights, *x, sum); }
  };

  // The sum stays in a register, and each run is multiplied as it is decoded. With kFinishesLate
  // it is added once the next has been decoded, when its dot products are long ready.
  static Floats multiply_one_token(const Rounded& tile, Panel panel, Floats sum) {
    auto x = tile.activations();
    x.tokens = 1;  // now a constant
    Prefetcher prefetcher(panel, 1);
    Unfinished last;
    for (int64_t left = tile.runs() / kRuns; left > 0; --left) {
      Decoder block = decoder_for_one_token(panel);
      UNROLL for (int index = 0; index < kRuns; ++index) {
        prefetcher.advance(kRunBytes);
        const Run weights = shifted_run(block, index);
        if constexpr (kFinishesLate) {
          UNROLL for (int word = 0; word < kRunWords; ++word)
            simd::in_order(weights.codes[word]);
          sum = simd::in_order(last.add_to(sum));
        }
        if (__builtin_expect(x.outliers(index).any(), 0)) {
          for (const Outlier& outlier : x.outliers(index)) {
            sum = Runs::template add<kOneTokenOrder>(weights, outlier, sum);
          }
        }
        last.dots = Runs::template dots<kOneTokenOrder>(weights, x.rounded[index]);
        last.x = x.rounded + index;
        copy_run(weights, last.weights);
        if constexpr (!kFinishesLate) sum = last.add_to(sum);
      }
      x.advance(kRuns);
      panel = panel.from(Decoder::kBlockBytes);
    }
    return kFinishesLate ? last.add_to(sum) : sum;
  }

  static METALQ_INLINE Decoder decoder_for_one_token(Panel panel) {
    if constexpr (kGoesByRow) {
      return Decoder(panel, Order::kByRow);
    } else {
      return Decoder(panel);
    }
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

  // Small blocks are decoded several at a time, which a few tokens repay.
  static void multiply_wide(const Rounded& tile, Panel panel, Floats* sums) {
    auto x = tile.activations();
    Prefetcher prefetcher(panel, Tile::kMaxPanels);
    for (int64_t left = tile.runs(); left > 0; left -= kMostBlockRuns) {
      const int runs = std::min<int64_t>(left, kMostBlockRuns);
      Run blocks[Tile::kMaxPanels][kMostBlockRuns];
      for (int i = 0; i < Tile::kMaxPanels; ++i) {
        for (int block = 0; block * kRuns < runs; ++block) {
          decode_runs<Decoder>(panel.below(i).from(block * Decoder::kBlockBytes),
                               blocks[i] + block * kRuns);
        }
      }
      Wide::add_block(blocks, runs, x, prefetcher, kRunBytes, sums);
      x.advance(runs);
      panel = panel.from(runs / kRuns * Decoder::kBlockBytes);
    }
  }
};

}  // namespace metalq
