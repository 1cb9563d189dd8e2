// A tile of tokens rounded to int8, for weights with kGroups scales in a run.
#pragma once

#include <cmath>
#include <memory>

#include "rounding.h"
#include "scratch.h"
#include "simd/by_pair.h"
#include "tile.h"

namespace metalq {

using TokenSet = uint64_t;  // a bit for each
static_assert(Tile::kMaxTokens <= 8 * sizeof(TokenSet));

// Two tokens' runs, as simd::dot_pair reads them.
template <int kGroups>
struct RoundedPair {
  struct Factors {
    float scale;
    float sum[kGroups];
  };

  int8_t codes[2 * kRunValues];
  Factors factors[2];

  METALQ_INLINE void set(int member, const RoundedRun<kGroups>& run) {
    constexpr int kBytes = simd::kPairedBytes;
    UNROLL for (int i = 0; i < kRunValues; i += kBytes)
      std::memcpy(codes + 2 * i + member * kBytes, run.codes + i, kBytes);
    factors[member].scale = run.scale;
    std::copy_n(run.sum, kGroups, factors[member].sum);
  }
};

constexpr int pairs_among(int tokens) {
  return simd::kPairsTokens ? tokens >> 1 : 0;
}

// A tile's activations from some run on.
template <int kGroups>
struct RoundedRuns {
  const RoundedRun<kGroups>* rounded;      // [runs, tokens], the order in which products read
  const RoundedRun<kGroups>* corrections;  // alike, but written only where `corrected` says
  const TokenSet* corrected;               // [runs]
  const RoundedPair<kGroups>* pairs;       // [runs, pairs_among(tokens)], a copy of `rounded`
  int tokens;

  METALQ_INLINE void advance(int runs) {
    rounded += runs * tokens;
    corrections += runs * tokens;
    corrected += runs;
    pairs += runs * pairs_among(tokens);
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
      peaks[run] = largest_magnitude(values + run * kRunValues);
    double squares = 0;
    for (int64_t run = 0; run < runs_; ++run) {
      squares += round_run(values + run * kRunValues, peaks[run], code_shift_,
                           rounded_[run * tokens_ + token]);
    }
    const double root_mean_square = std::sqrt(squares / (runs_ * kRunValues));
    const double coarsest_scale = kOutlierRatio * root_mean_square / kLargestActivation;
    for (int64_t run = 0; run < runs_; ++run) {
      if (rounded_[run * tokens_ + token].scale > coarsest_scale) {
        correct(run, token, values + run * kRunValues, peaks[run]);
      }
    }
    if (const int pairs = pairs_among(tokens_); token < 2 * pairs) {
      for (int64_t run = 0; run < runs_; ++run)
        pairs_[run * pairs + token / 2].set(token % 2, rounded_[run * tokens_ + token]);
    }
  }

  // The weights' codes will have been raised by `code_shift`.
  RoundedTile(int64_t width, int tokens, int code_shift)
      : runs_(width / kRunValues),
        tokens_(tokens),
        code_shift_(code_shift),
        rounded_(2 * runs_ * tokens),
        corrections_(&rounded_[runs_ * tokens]),
        corrected_(runs_),
        pairs_(pairs_among(tokens) ? new RoundedPair<kGroups>[runs_ * pairs_among(tokens)]
                                   : nullptr) {
    std::fill_n(corrected_.data(), runs_, TokenSet{});
  }

  int64_t runs() const { return runs_; }
  RoundedRuns<kGroups> activations() const {
    return {rounded_.data(), corrections_, corrected_.data(), pairs_.get(), tokens_};
  }

 private:
  // Rounding leaves a root-mean-square error of peak / (127 * sqrt(12)) in a run. A run whose peak
  // is further than this above the token's root mean square gets its remainders rounded as a second
  // run, which holds the token's error near 0.8% at worst, however heavy its tails.
  static constexpr double kOutlierRatio = 3.5;

  void correct(int64_t run, int token, const float* values, float peak) {
    const Rounded& coarse = rounded_[run * tokens_ + token];
    const Stretch stretch(peak);
    float remainders[kRunValues];  // in units of the coarse scale
    for (int i = 0; i < kRunValues; ++i) remainders[i] = stretch(values[i]) - coarse.codes[i];
    Rounded& correction = corrections_[run * tokens_ + token];
    round_run(remainders, largest_magnitude(remainders), code_shift_, correction);
    correction.scale *= coarse.scale;
    // Not a std::atomic, whose every read would make the compiler load a block's bytes again.
    __atomic_fetch_or(&corrected_[run], TokenSet{1} << token, __ATOMIC_RELAXED);
  }

  int64_t runs_;
  int tokens_;
  int code_shift_;
  Scratch<Rounded> rounded_;
  Rounded* corrections_;
  Scratch<TokenSet, 1024> corrected_;
  std::unique_ptr<RoundedPair<kGroups>[]> pairs_;
};

}  // namespace metalq
