// The sets of levels that a code can stand for. These and Grid give the searches:
//
//   anchor(run)                  the value that a trial scale is derived from
//   residuals(run, scale)        the result of taking the nearest levels under that scale
//   assign(run, scale, codes)    the codes of those levels, which settles the run
#pragma once

#include <algorithm>

#include "run.h"

namespace metalq::encoders {

// For levels that are chosen one value at a time, by Self::nearest and Self::code.
template <class Self>
struct ScalarLevels {
  Floats anchor(Run run) const { return run.extreme(); }

  Residuals residuals(Run run, Floats scale) const {
    const Floats per_scale = inverse(scale);
    Residuals sums;
    for (int i = 0; i < run.size; ++i) {
      const Floats level = self().nearest(run.values[i] * per_scale);
      sums.add(run.weights[i], multiply_add(-scale, level, run.values[i]), level);
    }
    return sums;
  }

  void assign(Run run, Floats scale, Ints* codes) const {
    assign(run, scale, inverse(scale), codes);
  }

  void assign(Run run, Floats scale, Floats per_scale, Ints* codes) const {
    for (int i = 0; i < run.size; ++i) {
      const Floats x = run.values[i] * per_scale;
      codes[i] = self().code(x);
      run.settle(i, scale * self().nearest(x));
    }
  }

 private:
  const Self& self() const { return static_cast<const Self&>(*this); }
};

// The integers from `low` to `high`, coded as their distance from `origin`.
struct Integers : ScalarLevels<Integers> {
  static constexpr float kStep = 1;
  float low, high;
  int origin;

  constexpr Integers(int low, int high, int origin) : low(low), high(high), origin(origin) {}
  constexpr Integers(int low, int high) : Integers(low, high, low) {}

  METALQ_INLINE Floats nearest(Floats x) const { return round(clamp(x, low, high)); }
  METALQ_INLINE Ints code(Floats x) const { return to_ints(nearest(x)) - origin; }
};

// 1, 3, ... 31, which multiply the scale of a grid format.
struct OddIntegers : ScalarLevels<OddIntegers> {
  static constexpr float kStep = 2, high = 31;

  METALQ_INLINE Floats nearest(Floats x) const { return 2 * round(clamp(x / 2 - 0.5f, 0, 15)) + 1; }
  METALQ_INLINE Ints code(Floats x) const { return to_ints(nearest(x)) >> 1; }
};

// Sixteen levels in any order, coded by their places in the codebook.
class LevelTable : public ScalarLevels<LevelTable> {
 public:
  static constexpr int kSize = 16;

  explicit LevelTable(const int8_t* codebook) {
    std::copy_n(codebook, kSize, levels_);
    std::sort(levels_, levels_ + kSize);
    for (int rank = 0; rank < kSize; ++rank) {
      codes_[rank] = std::find(codebook, codebook + kSize, levels_[rank]) - codebook;
      if (rank > 0) starts_[rank] = (levels_[rank - 1] + levels_[rank]) / 2;
    }
  }

  METALQ_INLINE Floats nearest(Floats x) const { return pick(levels_, x); }
  METALQ_INLINE Ints code(Floats x) const { return to_ints(pick(codes_, x)); }

 private:
  METALQ_INLINE Floats pick(const float* by_rank, Floats x) const {
    Floats found = splat(by_rank[0]);
    UNROLL for (int rank = 1; rank < kSize; ++rank) {
      found = x > starts_[rank] ? splat(by_rank[rank]) : found;
    }
    return found;
  }

  float levels_[kSize], codes_[kSize], starts_[kSize] = {};
};

}  // namespace metalq::encoders
