// The levels of IQ2 and IQ3: one code stands for a group of magnitudes, and signs are kept apart.
#pragma once

#include <algorithm>

#include "run.h"

namespace metalq::encoders {

enum class Signs {
  kFree,
  // Seven signs of each eight are stored, and the last makes the number of negatives even.
  kEven,
};

// Eight values as signs, and the magnitudes that the grid should match.
struct SplitSigns {
  static constexpr int kSize = 8;
  Floats magnitudes[kSize];
  Ints negative[kSize];  // all bits set, or none
  const Floats* weights;

  METALQ_INLINE SplitSigns(Run eight, Signs signs) : weights(eight.weights) {
    for (int i = 0; i < kSize; ++i) {
      magnitudes[i] = abs(eight.values[i]);
      negative[i] = eight.values[i] < 0;
    }
    if (signs == Signs::kEven) make_even();
  }

  Run run() const { return {magnitudes, weights, kSize}; }

 private:
  // A wrong sign costs in proportion to weight times magnitude, and leaves a negative to match.
  METALQ_INLINE void make_even() {
    Ints odd{}, cheapest{};
    Floats least = splat(kInfinity);
    for (int i = 0; i < kSize; ++i) {
      const Floats cost = weights[i] * magnitudes[i];
      odd ^= negative[i];
      cheapest = cost < least ? splat(i) : cheapest;
      least = min(cost, least);
    }
    for (int i = 0; i < kSize; ++i) {
      const Ints flips = odd & (cheapest == i);
      negative[i] ^= flips;
      magnitudes[i] = flips ? -magnitudes[i] : magnitudes[i];
    }
  }
};

// Each value's code has its sign in this bit.
constexpr int kSignBit = 31;

// Finds the nearest of all a grid's entries. The magnitudes take few distinct values, so each half
// of a group has few patterns. Their errors are tabulated, and among the entries that share a first
// half, each then costs one comparison.
template <int kGroup, int kEntries, int kDistinct, Signs kSigns>
class Grid {
 public:
  static constexpr int kCodebookSize = kGroup * kEntries;

  explicit Grid(const int8_t* codebook) {
    int ranks[256] = {}, distinct = 0;
    for (int magnitude = 0; magnitude <= INT8_MAX && distinct < kDistinct; ++magnitude) {
      if (!std::memchr(codebook, magnitude, kCodebookSize)) continue;
      ranks[magnitude] = distinct;
      magnitudes_[distinct++] = magnitude;
    }
    const auto pattern_of = [&](const int8_t* half) {
      int pattern = 0;
      for (int i = 0; i < kHalf; ++i) pattern = pattern * kDistinct + ranks[uint8_t(half[i])];
      return pattern;
    };
    for (auto& entries : entry_of_) std::fill_n(entries, kTags, -1);
    for (int entry = 0; entry < kEntries; ++entry) {
      const int8_t* group = codebook + entry * kGroup;
      std::copy_n(group, kGroup, entries_[entry]);
      entry_of_[pattern_of(group)][pattern_of(group + kHalf)] = entry;
    }
    list_second_halves();
  }

  Floats anchor(Run run) const {
    Floats found{};
    for (int e = 0; e < run.size / SplitSigns::kSize; ++e) {
      found = max(found, SplitSigns(run.part(e, SplitSigns::kSize), kSigns).run().highest());
    }
    return found;
  }

  Residuals residuals(Run run, Floats scale) const {
    Residuals sums;
    match(run, scale, [&](int i, Floats magnitude, Floats level, Ints, Ints) {
      sums.add(run.weights[i], multiply_add(-scale, level, magnitude), level);
    });
    return sums;
  }

  // A group's entry is in the code of each of its values.
  void assign(Run run, Floats scale, Ints* codes) const {
    match(run, scale, [&](int i, Floats, Floats level, Ints negative, Ints entry) {
      codes[i] = entry | (negative & INT32_MIN);
      run.settle(i, scale * (negative ? -level : level));
    });
  }

 private:
  static constexpr int kHalf = kGroup / 2;
  static constexpr int kPairPatterns = kDistinct * kDistinct;
  static constexpr int kPatterns = kHalf == 2 ? kPairPatterns : kPairPatterns * kPairPatterns;
  static constexpr int kTags = 128, kBundle = 4;

  // Calls take(index, magnitude, level, negative, entry) for each value in order.
  template <class Take>
  METALQ_INLINE void match(Run run, Floats scale, Take take) const {
    for (int e = 0; e < run.size / SplitSigns::kSize; ++e) {
      const SplitSigns eight(run.part(e, SplitSigns::kSize), kSigns);
      for (int g = 0; g < SplitSigns::kSize / kGroup; ++g) {
        const Ints entry = nearest(eight.run().part(g, kGroup), scale);
        float chosen[kLanes][kGroup];
        for (int lane = 0; lane < kLanes; ++lane) {
          std::memcpy(chosen[lane], entries_[entry[lane]], sizeof(chosen[lane]));
        }
        Floats levels[kGroup];
        transpose<kGroup>(&chosen[0][0], levels);
        for (int i = 0, at = g * kGroup; i < kGroup; ++i, ++at) {
          take(e * SplitSigns::kSize + at, eight.magnitudes[at], levels[i], eight.negative[at],
               entry);
        }
      }
    }
  }

  void list_second_halves() {
    int end = 0;
    for (int first = 0; first < kPatterns; ++first) {
      const int start = end;
      for (int second = 0; second < kPatterns; ++second) {
        if (entry_of_[first][second] >= 0) seconds_[end++] = second * sizeof(Ints);
      }
      while (end % kBundle != 0) seconds_[end++] = seconds_[start];
      ends_[first] = end;
    }
  }

  template <int kCount>
  METALQ_INLINE static void add_all_pairs(const Floats* first, const Floats* second, Floats* sums) {
    for (int a = 0; a < kCount; ++a) {
      for (int b = 0; b < kCount; ++b) sums[a * kCount + b] = first[a] + second[b];
    }
  }

  METALQ_INLINE void tabulate(Run half, Floats scale, Floats* errors) const {
    Floats singles[kHalf][kDistinct];
    for (int i = 0; i < kHalf; ++i) {
      for (int m = 0; m < kDistinct; ++m) {
        const Floats residual = half.values[i] - scale * magnitudes_[m];
        singles[i][m] = half.weights[i] * residual * residual;
      }
    }
    if constexpr (kHalf == 2) {
      add_all_pairs<kDistinct>(singles[0], singles[1], errors);
    } else {
      Floats pairs[2][kPairPatterns];
      add_all_pairs<kDistinct>(singles[0], singles[1], pairs[0]);
      add_all_pairs<kDistinct>(singles[2], singles[3], pairs[1]);
      add_all_pairs<kPairPatterns>(pairs[0], pairs[1], errors);
    }
  }

  Ints nearest(Run group, Floats scale) const {
    Floats first[kPatterns], second[kPatterns];
    tabulate(group.part(0, kHalf), scale, first);
    tabulate(group.part(1, kHalf), scale, second);
    // Errors order as their bits do, so with the pattern in the low bits one minimum finds both.
    Ints tagged[kPatterns];
    for (int p = 0; p < kPatterns; ++p) tagged[p] = (Ints(second[p]) & -kTags) | p;
    const auto listed = [&](int i) {
      return simd::load<Ints>(reinterpret_cast<const char*>(tagged) + seconds_[i]);
    };

    Floats least = splat(kInfinity);
    Ints best_first{}, best_second{};
    for (int p = 0, i = 0; p < kPatterns; ++p) {
      if (i == ends_[p]) continue;
      Ints partner = splat(INT32_MAX);
      for (; i < ends_[p]; i += kBundle) {
        partner =
            min(partner, min(min(listed(i), listed(i + 1)), min(listed(i + 2), listed(i + 3))));
      }
      const Floats error = first[p] + Floats(partner & -kTags);
      best_first = error < least ? splat(p) : best_first;
      best_second = error < least ? partner : best_second;
      least = min(error, least);
    }
    best_second &= kTags - 1;
    int32_t entries[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      // Nothing wins where a value is not finite.
      entries[lane] = std::max<int>(0, entry_of_[best_first[lane]][best_second[lane]]);
    }
    return simd::load<Ints>(entries);
  }

  float magnitudes_[kDistinct] = {};
  float entries_[kEntries][kGroup];
  int16_t entry_of_[kPatterns][kTags];  // by first half and second half, or -1
  // For each first half in turn, the second halves that follow it, as byte offsets in a table of
  // vectors. Repeats fill each list to whole bundles.
  uint16_t seconds_[kEntries + kPatterns * kBundle];
  int ends_[kPatterns];
};

}  // namespace metalq::encoders
