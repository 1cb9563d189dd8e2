// Decoded runs times rounded activations. Formats whose runs look alike share this code.
#pragma once

#include "decoder.h"
#include "rounded_tile.h"

namespace metalq {

// No code exceeds kLargestCode in magnitude.
template <class Run, int kLargestCode>
struct RunProduct {
  using Rounded = RoundedRun<Run::kGroups>;
  using Activations = RoundedRuns<Run::kGroups>;

  static METALQ_INLINE Floats add(const Run& weights, const Rounded& x, Floats sum) {
    if constexpr (Run::kHasExtremeScale) {
      static_assert(Run::kGroups == 1 && !Run::kHasOffset);
      // Either scale alone could take the dot product out of range, so they meet first.
      return simd::multiply_add(dot(weights, x, 0), weights.scale[0] * x.scale, sum);
    }
    Floats product = dot(weights, x, 0) * weights.scale[0];
    UNROLL for (int group = 0; group < Run::kGroups; ++group) {
      if (group > 0)
        product = simd::multiply_add(dot(weights, x, group), weights.scale[group], product);
      if constexpr (Run::kHasOffset) {
        product = simd::multiply_add(weights.offset[group], simd::splat(x.sum[group]), product);
      }
    }
    // The activations' scale goes last: it may be so extreme that only the result is in range.
    return simd::multiply_add(product, simd::splat(x.scale), sum);
  }

  // A run of weights stays in registers while every token meets it. `sums` is [tokens, kPanels].
  template <int kPanels>
  static METALQ_INLINE void add_tokens(const Run (&weights)[kPanels],
                                       const Activations& x,
                                       Floats* __restrict sums) {
    for (int token = 0; token < x.tokens; ++token) {
      add_panels(weights, x.rounded[token], sums + token * kPanels);
    }
    for (TokenSet rest = *x.corrected; rest; rest &= rest - 1) {
      const int token = __builtin_ctzll(rest);
      add_panels(weights, x.corrections[token], sums + token * kPanels);
    }
  }

  // Prefetching here spreads it out: in one burst for each block, much of it would be late.
  template <int kPanels>
  static METALQ_OUTLINE void add_block(const Run (*__restrict blocks)[kMostBlockRuns],
                                       int runs,
                                       Activations x,
                                       Prefetcher& __restrict prefetcher,
                                       int run_bytes,
                                       Floats* __restrict sums) {
    for (int index = 0; index < runs; ++index, x.advance(1)) {
      prefetcher.advance(kPanels * run_bytes);
      Run weights[kPanels];
      UNROLL for (int i = 0; i < kPanels; ++i)
        copy_run(blocks[i][index], weights[i]);
      add_tokens(weights, x, sums);
    }
  }

 private:
  static METALQ_INLINE Floats dot(const Run& weights, const Rounded& x, int group) {
    constexpr int kGroupWords = Run::kGroupValues / 4;
    const Ints start = simd::kUnsignedCodes ? simd::splat(x.start[group]) : Ints{};
    return simd::to_floats(simd::dot<kLargestCode, kGroupWords>(
        start, weights.codes + group * kGroupWords, x.codes + group * Run::kGroupValues));
  }

  // Storing only at the end lets the panels share their loads of x.
  template <int kPanels>
  static METALQ_INLINE void add_panels(const Run (&weights)[kPanels],
                                       const Rounded& x,
                                       Floats* sums) {
    Floats updated[kPanels];
    UNROLL for (int i = 0; i < kPanels; ++i)
      updated[i] = add(weights[i], x, sums[i]);
    UNROLL for (int i = 0; i < kPanels; ++i)
      sums[i] = updated[i];
  }
};

}  // namespace metalq
