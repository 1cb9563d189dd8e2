// The levels of IQ2 and IQ3: one code stands for a group of magnitudes, and signs are kept apart.
#pragma once

#include <algorithm>

#include "run.h"

namespace metalq::encoders {

// Finds the nearest of all a grid's entries. The magnitudes take few distinct values, so each half
// of a group has few patterns: their errors are tabulated, and an entry then costs one addition.
template <int kGroup, int kEntries, int kDistinct>
class Grid {
 public:
  static constexpr int kCodebookSize = kGroup * kEntries;

  explicit Grid(const int8_t* codebook) {
    int8_t sorted[kCodebookSize];
    std::copy_n(codebook, kCodebookSize, sorted);
    std::sort(sorted, sorted + kCodebookSize);
    static_cast<void>(std::unique(sorted, sorted + kCodebookSize));
    std::copy_n(sorted, kDistinct, magnitudes_);
    std::copy_n(codebook, kCodebookSize, entries_);
    for (int half = 0; half < 2 * kEntries; ++half) {
      int pattern = 0;
      for (int i = 0; i < kHalf; ++i) {
        const int8_t* found = std::find(sorted, sorted + kDistinct - 1, codebook[half * kHalf + i]);
        pattern = pattern * kDistinct + (found - sorted);
      }
      patterns_[half] = pattern;
    }
  }

  Floats anchor(Run run) const { return run.highest(); }

  Residuals residuals(Run run, Floats scale) const {
    Residuals sums;
    for (int g = 0; g < run.size / kGroup; ++g) {
      const Run group = run.part(g, kGroup);
      const Ints entry = nearest(group, scale);
      Floats levels[kGroup] = {};
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int i = 0; i < kGroup; ++i) levels[i][lane] = entries_[entry[lane] * kGroup + i];
      }
      for (int i = 0; i < kGroup; ++i) {
        sums.add(group.weights[i], multiply_add(-scale, levels[i], group.values[i]), levels[i]);
      }
    }
    return sums;
  }

  // A group's code goes in the place of its first value.
  void assign(Run run, Floats scale, Ints* codes) const {
    for (int g = 0; g < run.size / kGroup; ++g) {
      codes[g * kGroup] = nearest(run.part(g, kGroup), scale);
    }
  }

 private:
  static constexpr int kHalf = kGroup / 2;
  static constexpr int kPairPatterns = kDistinct * kDistinct;
  static constexpr int kPatterns = kHalf == 2 ? kPairPatterns : kPairPatterns * kPairPatterns;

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
    // Errors order as their bits do, so with the entry in the low bits one minimum finds both.
    constexpr int kChains = 4;
    Ints least[kChains];
    for (Ints& chain : least) chain = splat(INT32_MAX);
    for (int start = 0; start < kEntries; start += kChains) {
      UNROLL for (int c = 0; c < kChains; ++c) {
        const int entry = start + c;
        const Floats error = first[patterns_[2 * entry]] + second[patterns_[2 * entry + 1]];
        least[c] = min(least[c], (Ints(error) & -kEntries) | entry);
      }
    }
    return min(min(least[0], least[1]), min(least[2], least[3])) & (kEntries - 1);
  }

  float magnitudes_[kDistinct];
  float entries_[kCodebookSize];
  uint8_t patterns_[2 * kEntries];
};

enum class Signs {
  kFree,
  // Seven signs of each eight are stored, and the last makes the number of negatives even.
  kEven,
};

// A super-block as signs, and the magnitudes that the grid should match.
struct SplitSigns {
  Floats magnitudes[kSuperBlock];
  Ints negative[kSuperBlock];  // all bits set, or none

  SplitSigns(Run block, Signs signs) {
    for (int i = 0; i < kSuperBlock; ++i) {
      magnitudes[i] = abs(block.values[i]);
      negative[i] = block.values[i] < 0;
    }
    if (signs == Signs::kFree) return;
    for (int first = 0; first < kSuperBlock; first += 8) make_even(first, block.weights);
  }

 private:
  // A wrong sign costs in proportion to weight times magnitude, and leaves a negative to match.
  void make_even(int first, const Floats* weights) {
    Ints odd{}, cheapest{};
    Floats least = splat(kInfinity);
    for (int i = first; i < first + 8; ++i) {
      const Floats cost = weights[i] * magnitudes[i];
      odd ^= negative[i];
      cheapest = cost < least ? splat(i) : cheapest;
      least = min(cost, least);
    }
    for (int i = first; i < first + 8; ++i) {
      const Ints flips = odd & (cheapest == i);
      negative[i] ^= flips;
      magnitudes[i] = flips ? -magnitudes[i] : magnitudes[i];
    }
  }
};

}  // namespace metalq::encoders
