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

  template <Order kOrder = Order::kByLane>
  static METALQ_INLINE Floats add(const Run& weights, const Rounded& x, Floats sum) {
    if constexpr (kOrder == Order::kByRow) {
      static_assert(Run::kGroups == 1);
      const Ints dot = simd::dot_by_row<kLargestCode>(start_of(x, 0), weights.codes, x.codes);
      return add_dots({dot}, weights, x, sum);
    } else if constexpr (kOrder == Order::kByPair) {
      Dots dots;
      UNROLL for (int group = 0; group < Run::kGroups; ++group) {
        dots[group] = simd::dot_by_pair<kGroupWords>(weights.codes + group * kGroupWords,
                                                     x.codes + group * Run::kGroupValues);
      }
      return add_dots(dots, weights, x, sum);
    } else {
      return add_dots(dots(weights, x), weights, x, sum);
    }
  }

  // A run of weights stays in registers while every token meets it. `sums` is [tokens, kPanels].
  template <int kPanels>
  static METALQ_INLINE void add_tokens(const Run (&weights)[kPanels],
                                       const Activations& x,
                                       Floats* __restrict sums) {
    if constexpr (simd::kShortSighted && kPanels == 1) return add_overlapping(weights[0], x, sums);
    if constexpr (simd::kPairsTokens) return add_in_pairs(weights, x, sums);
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
  using Dots = std::array<Ints, Run::kGroups>;
  using Pair = RoundedPair<Run::kGroups>;
  static constexpr int kGroupWords = Run::kGroupValues / 4;

  template <class... Work>
  static METALQ_INLINE Dots dots(const Run& weights, const Rounded& x, Work... meanwhile) {
    if constexpr (Run::kGroups == 1) {
      return {dot(weights, x, 0, meanwhile...)};
    } else {
      return {dot(weights, x, 0), dot(weights, x, 1, meanwhile...)};
    }
  }

  template <class Factors>
  static METALQ_INLINE Floats
  add_dots(const Dots& dots, const Run& weights, const Factors& x, Floats sum) {
    if constexpr (Run::kHasExtremeScale) {
      static_assert(Run::kGroups == 1 && !Run::kHasOffset);
      // Either scale alone could take the dot product out of range, so they meet first.
      return simd::multiply_add(value_of(dots[0]), weights.scale[0] * x.scale, sum);
    }
    Floats product = scaled(dots[0], weights.scale[0]);
    UNROLL for (int group = 0; group < Run::kGroups; ++group) {
      if (group > 0)
        product = simd::multiply_add(value_of(dots[group]), weights.scale[group], product);
      if constexpr (Run::kHasOffset) {
        product = simd::multiply_add(weights.offset[group], simd::splat(x.sum[group]), product);
      }
    }
    // The activations' scale goes last: it may be so extreme that only the result is in range.
    return simd::multiply_add(product, simd::splat(x.scale), sum);
  }

  static METALQ_INLINE Ints start_of(const Rounded& x, int group) {
    return simd::kUnsignedCodes ? simd::splat(x.start[group]) : Ints{};
  }

  template <class... Work>
  static METALQ_INLINE Ints
  dot(const Run& weights, const Rounded& x, int group, Work... meanwhile) {
    return simd::dot<kLargestCode, kGroupWords>(start_of(x, group),
                                                weights.codes + group * kGroupWords,
                                                x.codes + group * Run::kGroupValues, meanwhile...);
  }

  static METALQ_INLINE Floats value_of(Ints dot) {
    return kDotsAreFloats ? Floats(dot) - kNoFraction : simd::to_floats(dot);
  }

  static METALQ_INLINE Floats scaled(Ints dot, Floats scale) {
    // The last product is exact, since a scale has few digits, and it serves every token.
    if (kDotsAreFloats) return simd::multiply_add(Floats(dot), scale, scale * -kNoFraction);
    return value_of(dot) * scale;
  }

  // Each token is finished during the next one's dot products, when its own are long ready.
  static METALQ_INLINE void add_overlapping(const Run& weights,
                                            const Activations& x,
                                            Floats* __restrict sums) {
    Dots waiting = dots(weights, x.rounded[0]);
    const Rounded* own = x.rounded;
    Floats* sum = sums;
    const auto finish = [&] { *sum = simd::in_order(add_dots(waiting, weights, *own, *sum)); };
    for (const Rounded* last = own + x.tokens - 1; own != last; ++own, ++sum) {
      waiting = dots(weights, own[1], finish);
    }
    for (TokenSet rest = *x.corrected; rest; rest &= rest - 1) {
      const int64_t token = __builtin_ctzll(rest);
      waiting = dots(weights, x.corrections[token], finish);
      own = x.corrections + token;
      sum = sums + token;
    }
    finish();
  }

  template <int kPanels>
  static METALQ_INLINE void add_in_pairs(const Run (&weights)[kPanels],
                                         const Activations& x,
                                         Floats* __restrict sums) {
    // An odd token goes first, because there are no registers to keep the weights in both orders.
    if (const int last = x.tokens - 1; last % 2 == 0) {
      add_panels(weights, x.rounded[last], sums + last * kPanels);
    }
    // Panels share their loads of x, unless their offsets leave too few registers.
    constexpr int kAtOnce = Run::kHasOffset ? 1 : kPanels;
    UNROLL for (int first = 0; first < kPanels; first += kAtOnce, sums += kAtOnce) {
      Run paired[kAtOnce];
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        copy_run(weights[first + i], paired[i]);
        simd::pair_rows<kRunWords>(paired[i].codes);
      }
      Floats* own = sums;
      const Pair* end = x.pairs + pairs_among(x.tokens);
      for (const Pair* pair = x.pairs; pair != end; ++pair, own += 2 * kPanels) {
        UNROLL for (int i = 0; i < kAtOnce; ++i)
          add_pair(paired[i], *pair, own[i], own[kPanels + i]);
      }
      for (TokenSet rest = *x.corrected; rest; rest &= rest - 1) {
        const int token = __builtin_ctzll(rest);
        add_panels<Order::kByPair>(paired, x.corrections[token], sums + token * kPanels);
      }
    }
  }

  static METALQ_INLINE void add_pair(const Run& weights,
                                     const Pair& x,
                                     Floats& first_sum,
                                     Floats& second_sum) {
    Dots first, second;
    UNROLL for (int group = 0; group < Run::kGroups; ++group) {
      const auto both = simd::dot_pair<kGroupWords>(weights.codes + group * kGroupWords,
                                                    x.codes + 2 * group * Run::kGroupValues);
      first[group] = both[0];
      second[group] = both[1];
    }
    first_sum = add_dots(first, weights, x.factors[0], first_sum);
    second_sum = add_dots(second, weights, x.factors[1], second_sum);
  }

  // Storing only at the end lets the panels share their loads of x.
  template <Order kOrder = Order::kByLane, int kPanels>
  static METALQ_INLINE void add_panels(const Run (&weights)[kPanels],
                                       const Rounded& x,
                                       Floats* sums) {
    Floats updated[kPanels];
    UNROLL for (int i = 0; i < kPanels; ++i)
      updated[i] = add<kOrder>(weights[i], x, sums[i]);
    UNROLL for (int i = 0; i < kPanels; ++i)
      sums[i] = updated[i];
  }
};

}  // namespace metalq
