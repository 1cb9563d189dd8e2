// A tile of tokens rounded to int8, for weights with kGroups scales in a run. Values that would
// coarsen their run's scale too much are set aside as outliers, and stay floats.
#pragma once

#include <cmath>

#include "rounding.h"
#include "scratch.h"
#include "tile.h"

namespace metalq {

struct Outlier {
  int32_t token;
  uint32_t index;  // among the token's values
  float value;

  unsigned position() const { return index % kRunValues; }
};

// In order of token, and then of index.
struct Outliers {
  const Outlier *first, *beyond;

  const Outlier* begin() const { return first; }
  const Outlier* end() const { return beyond; }
  bool any() const { return first != beyond; }
};

// A tile's activations from some run on.
template <int kGroups>
struct RoundedRuns {
  const RoundedRun<kGroups>* rounded;   // [runs, tokens], the order in which products read
  const Outlier* const* first_outlier;  // [runs + 1]
  int tokens;

  METALQ_INLINE Outliers outliers(int run) const {
    return {first_outlier[run], first_outlier[run + 1]};
  }

  METALQ_INLINE void advance(int runs) {
    rounded += runs * tokens;
    first_outlier += runs;
  }
};

template <int kGroups>
class RoundedTile final : public Tile {
  using Rounded = RoundedRun<kGroups>;

 public:
  static int64_t token_bytes(int64_t width) { return width / kRunValues * sizeof(Rounded); }

  void set_token(int token, const float* values) override {
    // All the peaks come first, so that no run's rounding has to wait for its own.
    Scratch<float, 1024> peaks(runs_);
    for (int64_t run = 0; run < runs_; ++run)
      peaks[run] = largest_magnitude(values + run * kRunValues, kRunValues);
    const float limit = outlier_limit(values, largest_magnitude(peaks.data(), runs_));
    Outlier* aside = &by_token_[token * runs_ * kRoomPerRun];
    set_aside_[token].first = aside;
    for (int64_t run = 0; run < runs_; ++run) {
      if (!(peaks[run] > limit)) continue;
      const Division division = divide_at(limit, values + run * kRunValues);
      peaks[run] = division.peak_within;
      for (uint32_t rest = division.beyond; rest; rest &= rest - 1) {
        const uint32_t index = run * kRunValues + __builtin_ctz(rest);
        *aside++ = {token, index, values[index]};
      }
    }
    set_aside_[token].beyond = aside;
    for (int64_t run = 0; run < runs_; ++run) {
      round_run(values + run * kRunValues, peaks[run], code_shift_,
                rounded_[run * tokens_ + token]);
    }
  }

  // Sorts the outliers by run, so that a product meets each run's in one loop.
  void finish() override {
    Scratch<int64_t, 1024> counts(runs_);
    std::fill_n(counts.data(), runs_, 0);
    for (int token = 0; token < tokens_; ++token) {
      for (const Outlier& outlier : set_aside_[token]) ++counts[outlier.index / kRunValues];
    }
    // A run's cursor is one entry further on, so it ends as the start of the next run.
    Outlier** cursors = first_outlier_.data() + 1;
    Outlier* next = first_outlier_[0] = by_run_.data();
    for (int64_t run = 0; run < runs_; next += counts[run++]) cursors[run] = next;
    for (int token = 0; token < tokens_; ++token) {
      for (const Outlier& outlier : set_aside_[token])
        *cursors[outlier.index / kRunValues]++ = outlier;
    }
  }

  // The weights' codes will have been raised by `code_shift`.
  RoundedTile(int64_t width, int tokens, int code_shift)
      : runs_(width / kRunValues),
        tokens_(tokens),
        code_shift_(code_shift),
        rounded_(runs_ * tokens),
        by_token_(runs_ * tokens * kRoomPerRun),
        by_run_(runs_ * tokens * kRoomPerRun),
        first_outlier_(runs_ + 1) {}

  int64_t runs() const { return runs_; }
  RoundedRuns<kGroups> activations() const {
    return {rounded_.data(), first_outlier_.data(), tokens_};
  }

 private:
  // Rounding leaves a root-mean-square error of peak / (127 * sqrt(12)) in a run. With no peak
  // further than this above the token's root mean square, its error is near 0.75% at worst.
  static constexpr float kOutlierRatio = 3.25f;
  // Fewer than one value in the square of that ratio can exceed it.
  static constexpr int kRoomPerRun = 4;
  static_assert(kRoomPerRun * kOutlierRatio * kOutlierRatio > 1.25 * kRunValues);

  // NaN, which nothing exceeds, if the token's `peak` is zero or not finite.
  float outlier_limit(const float* values, float peak) const {
    // Once stretched, no square overflows and none that matters underflows.
    const Stretch stretch(peak);
    Floats squares[kRunValues / kLanes] = {};
    for (int64_t run = 0; run < runs_; ++run) {
      UNROLL for (Floats& sum : squares) {
        const Floats stretched = stretch(simd::load<Floats>(values));
        sum = simd::multiply_add(stretched, stretched, sum);
        values += kLanes;
      }
    }
    float total = 0;
    for (int i = 1; i < kRunValues / kLanes; ++i) squares[0] += squares[i];
    for (int lane = 0; lane < kLanes; ++lane) total += squares[0][lane];
    const float share =
        kOutlierRatio / kLargestActivation * std::sqrt(total / (runs_ * kRunValues));
    // A limit that had been flushed to zero would leave too little room.
    return std::max(share * peak, std::numeric_limits<float>::min());
  }

  int64_t runs_;
  int tokens_;
  int code_shift_;
  Scratch<Rounded, 4096> rounded_;
  Scratch<Outlier, 3072> by_token_;  // [tokens, runs * kRoomPerRun]
  Outliers set_aside_[kMaxTokens];   // what each token has put there
  Scratch<Outlier, 3072> by_run_;
  Scratch<Outlier*, 1024> first_outlier_;
};

}  // namespace metalq
