// A tile of tokens rounded to int8, and its product with a panel of quantised weights.
#pragma once

#include <atomic>
#include <cmath>
#include <memory>
#include <utility>

#include "decoder.h"
#include "parallel.h"
#include "rounding.h"

namespace metalq {

template <class Decoder>
class IntegerTile {
  using Run = typename Decoder::Run;
  using Rounded = RoundedRun<Run::kGroups>;
  using TokenSet = uint64_t;  // a bit for each

 public:
  static constexpr int kMaxTokens = 8 * sizeof(TokenSet);

  static int64_t row_bytes(int64_t width) {
    return width / Decoder::kBlockValues * Decoder::kBlockBytes;
  }
  static int64_t token_bytes(int64_t width) { return width / kRunValues * sizeof(Rounded); }

  IntegerTile(int64_t width, int tokens)
      : runs_(width / kRunValues),
        tokens_(tokens),
        rounded_(new Rounded[2 * runs_ * tokens]),
        corrections_(&rounded_[runs_ * tokens]),
        corrected_(new std::atomic<TokenSet>[runs_]()) {}

  // Threads may set different tokens at once.
  void set_token(int token, const float* values) {
    float remainders[kRunValues];
    double squares = 0;
    for (int64_t run = 0; run < runs_; ++run) {
      squares += round_run(values + run * kRunValues, kCodeShift, rounded_[run * tokens_ + token],
                           remainders);
    }
    const double root_mean_square = std::sqrt(squares / (runs_ * kRunValues));
    const double coarsest_scale = kOutlierRatio * root_mean_square / kLargestActivation;
    for (int64_t run = 0; run < runs_; ++run) {
      if (rounded_[run * tokens_ + token].scale > coarsest_scale) correct(run, token, values);
    }
  }

  // Adds each token's product with `panel` and those below it to sums[token]. A run of weights is
  // decoded once, and stays in registers while every token meets it.
  template <int kPanels>
  void multiply(Panel panel, Floats (*__restrict sums)[kPanels]) const {
    constexpr int kBlockRuns = Decoder::kBlockValues / kRunValues;
    const int tokens = tokens_;
    const Rounded* rounded = rounded_.get();
    const ptrdiff_t to_correction = corrections_ - rounded;
    const std::atomic<TokenSet>* corrected = corrected_.get();
    Prefetcher<kPanels> prefetcher(panel);
    for (int64_t left = runs_ / kBlockRuns; left > 0; --left) {
      const auto blocks = open_blocks(panel, std::make_index_sequence<kPanels>());
      UNROLL for (int index = 0; index < kBlockRuns; ++index) {
        prefetcher.template advance<divide_up(Decoder::kBlockBytes, kBlockRuns)>();
        Run weights[kPanels];
        UNROLL for (int i = 0; i < kPanels; ++i)
          weights[i] = shifted(blocks[i].run(index));
        for (int token = 0; token < tokens; ++token)
          accumulate(weights, rounded[token], sums[token]);
        for (TokenSet rest = corrected->load(std::memory_order_relaxed); rest; rest &= rest - 1) {
          const int token = __builtin_ctzll(rest);
          accumulate(weights, rounded[to_correction + token], sums[token]);
        }
        rounded += tokens;
        ++corrected;
      }
      panel = panel.from(Decoder::kBlockBytes);
    }
  }

 private:
  static constexpr int kCodeShift = simd::kUnsignedCodes ? -Decoder::kMinCode : 0;
  static constexpr int kLargestCode =
      std::max(Decoder::kMaxCode + kCodeShift, -(Decoder::kMinCode + kCodeShift));

  // Rounding leaves a root-mean-square error of peak / (127 * sqrt(12)) in a run. A run whose peak
  // is further than this above the token's root mean square gets its remainders rounded as a second
  // run, which holds the token's error near 0.8% at worst, however heavy its tails.
  static constexpr double kOutlierRatio = 3.5;

  void correct(int64_t run, int token, const float* values) {
    Rounded coarse;
    float remainders[kRunValues], unused[kRunValues];
    round_run(values + run * kRunValues, kCodeShift, coarse, remainders);
    Rounded& correction = corrections_[run * tokens_ + token];
    round_run(remainders, kCodeShift, correction, unused);
    correction.scale *= coarse.scale;
    corrected_[run].fetch_or(TokenSet{1} << token, std::memory_order_relaxed);
  }

  template <size_t... kIndex>
  static METALQ_INLINE auto open_blocks(Panel panel, std::index_sequence<kIndex...>) {
    return std::array<Decoder, sizeof...(kIndex)>{Decoder(panel.below(kIndex))...};
  }

  static METALQ_INLINE Run shifted(Run weights) {
    UNROLL for (Bytes& codes : weights.codes)
      codes += uint8_t{kCodeShift};
    return weights;
  }

  static METALQ_INLINE Floats add_product(const Run& weights, const Rounded& x, Floats sum) {
    constexpr int kGroupWords = Run::kGroupValues / 4;
    UNROLL for (int group = 0; group < Run::kGroups; ++group) {
      const Ints start = kCodeShift ? simd::splat(x.start[group]) : Ints{};
      const Ints dot = simd::dot<kLargestCode, kGroupWords>(
          start, weights.codes + group * kGroupWords, x.codes + group * Run::kGroupValues);
      Floats product = simd::to_floats(dot) * weights.scale[group];
      if constexpr (Run::kHasOffset) {
        product = simd::multiply_add(weights.offset[group], simd::splat(x.sum[group]), product);
      }
      // The activations' scale goes last: it may be so extreme that only the result is in range.
      sum = simd::multiply_add(product, simd::splat(x.scale), sum);
    }
    return sum;
  }

  // Storing only at the end lets the panels share their loads of x.
  template <int kPanels>
  static METALQ_INLINE void accumulate(const Run (&weights)[kPanels],
                                       const Rounded& x,
                                       Floats (&sums)[kPanels]) {
    Floats updated[kPanels];
    UNROLL for (int i = 0; i < kPanels; ++i)
      updated[i] = add_product(weights[i], x, sums[i]);
    UNROLL for (int i = 0; i < kPanels; ++i)
      sums[i] = updated[i];
  }

  int64_t runs_;
  int tokens_;
  std::unique_ptr<Rounded[]> rounded_;  // [runs, tokens], the order in which `multiply` reads
  Rounded* corrections_;                // alike, but written only where `corrected_` says
  std::unique_ptr<std::atomic<TokenSet>[]> corrected_;  // [runs]
};

}  // namespace metalq
