// RunProduct's sums for several tokens on AVX2, where one panel's run fills half of the registers.
// The runs of four panels stay in the first-level cache instead, and each step is taken for all
// four before the next, so that no instruction waits for the one before it.
#pragma once

#include "run_product.h"

namespace metalq {

template <class Run, int kLargestCode, int kShift>
class WideProduct {
  using Steps = RunProduct<Run, kLargestCode, kShift>;
  using Rounded = typename Steps::Rounded;
  static constexpr int kPanels = Tile::kMaxPanels;

 public:
  // As RunProduct::add_block.
  static METALQ_OUTLINE void add_block(const Run (*blocks)[kMostBlockRuns],
                                       int runs,
                                       typename Steps::Activations x,
                                       Prefetcher& __restrict prefetcher,
                                       int run_bytes,
                                       Floats* sums) {
    for (int index = 0; index < runs; ++index, x.advance(1)) {
      prefetcher.advance(kPanels * run_bytes);
      const Weights weights{blocks, index};
      for (const Outlier& outlier : x.outliers(0)) {
        add_outlier(weights.reloaded(), outlier, sums + outlier.token * kPanels);
      }
      if constexpr (Steps::kShort && Run::kGroups == 1) {
        add_overlapping(weights, x.rounded, x.tokens, sums);
      } else if constexpr (kLargestCode > 127) {
        add_by_digits(weights, x.rounded, x.tokens, sums);
      } else {
        for (int token = 0; token < x.tokens; ++token) {
          const Weights own = weights.reloaded();
          const Rounded& rounded = x.rounded[token];
          const auto dots_of = [&](int group)
                                   METALQ_INLINE_LAMBDA { return dots(own, rounded, group); };
          add_dots(own, rounded, sums + token * kPanels, dots_of);
        }
      }
    }
  }

 private:
  template <class Vector>
  using ByPanel = std::array<Vector, kPanels>;

  // The same run of each panel.
  class Weights {
   public:
    METALQ_INLINE Weights(const Run (*blocks)[kMostBlockRuns], int index)
        : first_(reinterpret_cast<const uint8_t*>(&blocks[0][index])) {}

    METALQ_INLINE const Run& operator[](int panel) const {
      return *reinterpret_cast<const Run*>(first_ + panel * sizeof(Run[kMostBlockRuns]));
    }

    // Or the compiler would load them before a loop, only to spill them.
    METALQ_INLINE Weights reloaded() const {
      Weights same = *this;
      asm volatile("" : "+r"(same.first_));
      return same;
    }

   private:
    const uint8_t* first_;
  };

  template <class Vector, class Step>
  static METALQ_INLINE void for_panels(ByPanel<Vector>& results, Step step) {
    UNROLL for (int i = 0; i < kPanels; ++i)
      results[i] = simd::in_order(step(i));
  }

  static METALQ_INLINE void store(const ByPanel<Floats>& values, Floats* sums) {
    UNROLL for (int i = 0; i < kPanels; ++i)
      sums[i] = values[i];
  }

  static METALQ_INLINE void add_outlier(Weights weights, Outlier x, Floats* sums) {
    // A load that starts at lane 0's code has every lane's in its low byte. It ends within the run.
    const size_t offset = x.position() / 4 * sizeof(Bytes) + x.position() % 4;
    ByPanel<Ints> codes;
    for_panels(codes, [&](int i) {
      return (simd::load<Ints>(reinterpret_cast<const uint8_t*>(&weights[i]) + offset) & 0xFF) -
             kShift;
    });
    ByPanel<Floats> values;
    for_panels(values, [&](int i) { return simd::to_floats(codes[i]); });
    for_panels(values,
               [&](int i) { return Steps::weight_of(values[i], weights[i], x.position()); });
    for_panels(values,
               [&](int i) { return simd::multiply_add(values[i], simd::splat(x.value), sums[i]); });
    store(values, sums);
  }

  struct NoWork {
    METALQ_INLINE void operator()(int) const {}
  };

  // Calls meanwhile(k) once the products of the group's k-th word are under way.
  template <class Work = NoWork>
  static METALQ_INLINE ByPanel<Ints> short_sums(
      Weights weights, const int8_t* x, int group, Ints start, Work meanwhile = {}) {
    ByPanel<Ints> sums, latest;
    UNROLL for (int k = 0; k < Steps::kGroupWords; ++k) {
      const int word = group * Steps::kGroupWords + k;
      UNROLL for (int i = 0; i < kPanels; ++i) {
        sums[i] = k == 0 ? start : simd::add_shorts(sums[i], latest[i]);
        latest[i] = simd::short_products(weights[i].codes[word], x + 4 * word);
      }
      meanwhile(k);
    }
    for_panels(sums, [&](int i) { return simd::add_shorts(sums[i], latest[i]); });
    return sums;
  }

  static METALQ_INLINE ByPanel<Ints> widen(ByPanel<Ints> sums) {
    for_panels(sums, [&](int i) { return simd::widen(sums[i]); });
    return sums;
  }

  static METALQ_INLINE ByPanel<Ints> dots(Weights weights, const Rounded& x, int group) {
    if constexpr (Steps::kShort)
      return widen(short_sums(weights, x.codes, group, Steps::start_of(x, group)));
    ByPanel<Ints> dots;
    for_panels(dots, [&](int i) { return Steps::dot(weights[i], x, group); });
    return dots;
  }

  template <class DotsOfGroup>
  static METALQ_INLINE void add_dots(Weights weights,
                                     const Rounded& x,
                                     Floats* sums,
                                     DotsOfGroup dots_of) {
    ByPanel<Floats> values, products{};
    UNROLL for (int group = 0; group < Run::kGroups; ++group) {
      const ByPanel<Ints> own = dots_of(group);
      for_panels(values, [&](int i) { return simd::to_floats(own[i]); });
      for_panels(products, [&](int i) {
        return Steps::add_scaled(products[i], values[i], weights[i], group);
      });
      for_panels(products,
                 [&](int i) { return Steps::add_offset(products[i], weights[i], x, group); });
    }
    for_panels(products,
               [&](int i) { return Steps::add_product(sums[i], products[i], weights[i], x); });
    store(products, sums);
  }

  // For codes so large that one pair of products could saturate: x is two digits from -8 to 8.
  static METALQ_INLINE void add_by_digits(Weights weights,
                                          const Rounded* x,
                                          int tokens,
                                          Floats* sums) {
    int8_t low[Tile::kMaxTokens][kRunValues], high[Tile::kMaxTokens][kRunValues];
    for (int token = 0; token < tokens; ++token) {
      for (int i = 0; i < kRunValues; ++i) {
        high[token][i] = static_cast<int8_t>((x[token].codes[i] + 8) >> 4);
        low[token][i] = static_cast<int8_t>(x[token].codes[i] - 16 * high[token][i]);
      }
    }
    for (int token = 0; token < tokens; ++token) {
      const auto dots_of = [&](int group) METALQ_INLINE_LAMBDA {
        const ByPanel<Ints> sixteens =
            widen(short_sums(weights.reloaded(), high[token], group, Ints{}));
        ByPanel<Ints> dots = widen(short_sums(weights.reloaded(), low[token], group, Ints{}));
        for_panels(dots, [&](int i) {
          return Steps::start_of(x[token], group) + 16 * sixteens[i] + dots[i];
        });
        return dots;
      };
      add_dots(weights.reloaded(), x[token], sums + token * kPanels, dots_of);
    }
  }

  // The steps of add_dots, but taken among the next token's multiplications.
  static METALQ_INLINE void add_overlapping(Weights weights,
                                            const Rounded* x,
                                            int tokens,
                                            Floats* sums) {
    ByPanel<Ints> waiting = short_sums(weights.reloaded(), x->codes, 0, Steps::start_of(*x, 0));
    ByPanel<Floats> values;
    const auto finish = [&](int step) METALQ_INLINE_LAMBDA {
      if (step == 0) waiting = widen(waiting);
      if (step == 5) store(values, sums);
      if (step < 1 || step > 4) return;
      for_panels(values, [&](int i) METALQ_INLINE_LAMBDA {
        return step == 1   ? simd::to_floats(waiting[i])
               : step == 2 ? Steps::add_scaled(Floats{}, values[i], weights[i], 0)
               : step == 3 ? Steps::add_offset(values[i], weights[i], *x, 0)
                           : Steps::add_product(sums[i], values[i], weights[i], *x);
      });
    };
    for (; tokens > 1; --tokens, ++x, sums += kPanels) {
      weights = weights.reloaded();
      waiting = short_sums(weights, x[1].codes, 0, Steps::start_of(x[1], 0), finish);
    }
    UNROLL for (int step = 0; step < kRunWords; ++step)
      finish(step);
  }
};

}  // namespace metalq
