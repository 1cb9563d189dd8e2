// Decoded runs times rounded activations. Formats whose runs look alike share this code.
// On every path, a token's sum takes a run's outliers in order, and then its other values.
#pragma once

#include "decoder.h"
#include "rounded_tile.h"

namespace metalq {

// The codes have been raised by kShift, and none then exceeds kLargestCode in magnitude.
template <class Run, int kLargestCode, int kShift>
struct RunProduct {
  using Rounded = RoundedRun<Run::kGroups>;
  using Activations = RoundedRuns<Run::kGroups>;
  using Dots = std::array<Ints, Run::kGroups>;
  static constexpr int kGroupWords = Run::kGroupValues / 4;
  static constexpr bool kShort = have_short_sums(kShift, Run::kGroups);

  template <Order kOrder = Order::kByLane>
  static METALQ_INLINE Dots dots(const Run& weights, const Rounded& x) {
    Dots dots;
    UNROLL for (int group = 0; group < Run::kGroups; ++group)
      dots[group] = dot<kOrder>(weights, x, group);
    return dots;
  }

  static METALQ_INLINE Floats add_dots(const Dots& dots,
                                       const Run& weights,
                                       const Rounded& x,
                                       Floats sum) {
    Floats product{};
    UNROLL for (int group = 0; group < Run::kGroups; ++group) {
      product = add_scaled(product, simd::to_floats(dots[group]), weights, group);
      product = add_offset(product, weights, x, group);
    }
    return add_product(sum, product, weights, x);
  }

  template <Order kOrder = Order::kByLane>
  static METALQ_INLINE Floats add(const Run& weights, const Rounded& x, Floats sum) {
    return add_dots(dots<kOrder>(weights, x), weights, x, sum);
  }

  template <Order kOrder = Order::kByLane>
  static METALQ_INLINE Floats add(const Run& weights, const Outlier& x, Floats sum) {
    const Bytes shifted = kOrder == Order::kByRow ? simd::code_by_row(weights.codes, x.position())
                                                  : simd::code_by_lane(weights.codes, x.position());
    const Floats code = simd::to_floats(Ints(shifted - uint8_t{kShift}) >> 24);
    return simd::multiply_add(weight_of(code, weights, x.position()), simd::splat(x.value), sum);
  }

  // A run of weights stays in registers while every token meets it. `sums` is [tokens, kPanels].
  template <int kPanels>
  static METALQ_INLINE void add_tokens(const Run (&weights)[kPanels],
                                       const Activations& x,
                                       Floats* __restrict sums) {
    for (const Outlier& outlier : x.outliers(0))
      add_panels(weights, outlier, sums + outlier.token * kPanels);
    for (int token = 0; token < x.tokens; ++token) {
      add_panels(weights, x.rounded[token], sums + token * kPanels);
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

  // What follows are the steps of the above, which WideProduct takes in another order.

  static METALQ_INLINE Ints start_of(const Rounded& x, int group) {
    return kShift ? simd::splat(x.start[group]) : Ints{};
  }

  template <Order kOrder = Order::kByLane>
  static METALQ_INLINE Ints dot(const Run& weights, const Rounded& x, int group) {
    const Bytes* codes = weights.codes + group * kGroupWords;
    const int8_t* values = x.codes + group * Run::kGroupValues;
    Ints sums = start_of(x, group);
    if constexpr (kOrder == Order::kByRow) {
      static_assert(Run::kGroups == 1);
      return simd::dot_by_row<kLargestCode, kShort>(sums, codes, values);
    } else if constexpr (kShort) {
      // Each product is added only once the next is under way.
      Ints latest = simd::short_products(codes[0], values);
      UNROLL for (int word = 1; word < kGroupWords; ++word) {
        const Ints product = simd::short_products(codes[word], values + 4 * word);
        sums = simd::add_shorts(sums, latest);
        latest = product;
      }
      return simd::widen(simd::add_shorts(sums, latest));
    } else {
      return simd::dot<kLargestCode, kGroupWords>(sums, codes, values);
    }
  }

  static METALQ_INLINE Floats add_scaled(Floats product,
                                         Floats dot,
                                         const Run& weights,
                                         int group) {
    if (Run::kHasExtremeScale) return dot;
    if (Run::kGroups == 1 || group == 0) return dot * weights.scale[0];
    return simd::multiply_add(dot, weights.scale[group], product);
  }

  static METALQ_INLINE Floats add_offset(Floats product,
                                         const Run& weights,
                                         const Rounded& x,
                                         int group) {
    if (!Run::kHasOffset) return product;
    return simd::multiply_add(weights.offset[group], simd::splat(x.sum[group]), product);
  }

  static METALQ_INLINE Floats add_product(Floats sum,
                                          Floats product,
                                          const Run& weights,
                                          const Rounded& x) {
    if constexpr (Run::kHasExtremeScale) {
      static_assert(Run::kGroups == 1 && !Run::kHasOffset);
      // Either scale alone could take the dot product out of range, so they meet first.
      return simd::multiply_add(product, weights.scale[0] * x.scale, sum);
    }
    // The activations' scale goes last: it may be so extreme that only the result is in range.
    return simd::multiply_add(product, simd::splat(x.scale), sum);
  }

  static METALQ_INLINE Floats weight_of(Floats code, const Run& weights, unsigned position) {
    // A choice between values, because a variable index would keep the run out of registers.
    const auto own = [&](const Floats* factors) {
      const Floats first = factors[0], last = factors[Run::kGroups - 1];
      return position < Run::kGroupValues ? first : last;
    };
    if (!Run::kHasOffset) return code * own(weights.scale);
    return simd::multiply_add(code, own(weights.scale), own(weights.offset));
  }

 private:
  // Storing only at the end lets the panels share their loads of x.
  template <int kPanels, class Values>
  static METALQ_INLINE void add_panels(const Run (&weights)[kPanels],
                                       const Values& x,
                                       Floats* sums) {
    Floats updated[kPanels];
    UNROLL for (int i = 0; i < kPanels; ++i)
      updated[i] = add(weights[i], x, sums[i]);
    UNROLL for (int i = 0; i < kPanels; ++i)
      sums[i] = updated[i];
  }
};

}  // namespace metalq
