// Super-blocks, in which each part's scale is a small multiplier times one float16 unit.
//
// Each part first finds the scale that it would like. Those scales are then a run of their own,
// weighted by stiffness, and the same search finds their unit. Last, each part tries the
// multipliers next to its wish, since a different scale brings different codes. By then, error
// feedback has moved the part's values to make up for the parts before it.
#pragma once

#include "affine_search.h"
#include "scale_search.h"

namespace metalq::encoders {

// Calls `attempt` with 0, -1, 1, -2 and so on, so that of equal results the nearest stays.
template <class Attempt>
METALQ_INLINE void try_within(int reach, Attempt attempt) {
  for (int i = 0; i <= 2 * reach; ++i) attempt(float(i % 2 ? -(i + 1) / 2 : i / 2));
}

// Feedback moves a part's values after its wish was made, so a further multiplier may be best.
inline int reach_of(Run block, float multipliers) {
  return block.feedback ? std::max(1, int(__builtin_fabsf(multipliers)) / 10) : 1;
}

// The multiplier of the largest magnitude.
inline float farthest(Integers multipliers) {
  return -multipliers.low > multipliers.high ? multipliers.low : multipliers.high;
}

inline float farthest(OddIntegers multipliers) {
  return multipliers.high;
}

// `unit_factor` is what the format multiplies its float16 by.
template <class Multipliers>
Floats fit_unit(Run wishes, Multipliers multipliers, float unit_factor = 1) {
  const float last = farthest(multipliers);
  const float inwards = (last < 0 ? 1 : -1) * Multipliers::kStep;
  const auto storable = [=](Floats unit) { return half_scale(unit / unit_factor) * unit_factor; };
  return fit_scale(wishes, multipliers, {{last, inwards / 4, 13}, {last, -inwards / 4, 3}},
                   storable)
      .scale;
}

struct ScaledParts {
  Floats half;
  Ints multipliers[kMostParts];
  Ints codes[kSuperBlock];
};

template <class Levels, class Multipliers>
ScaledParts fit_scaled_parts(Run block,
                             int part_size,
                             const Levels& levels,
                             Sweeps sweeps,
                             Multipliers multipliers,
                             float unit_factor = 1) {
  const int parts = block.size / part_size;
  const float limit = __builtin_fabsf(farthest(multipliers)) * unit_factor * kLargestHalf;
  const float floor = farthest(multipliers) < 0 ? -limit : 0;
  const auto bounded = [=](Floats scale) { return clamp(scale, floor, limit); };
  Floats wishes[kMostParts], stiffness[kMostParts];
  for (int p = 0; p < parts; ++p) {
    const ScaleFit fit = fit_scale(block.part(p, part_size), levels, sweeps, bounded);
    wishes[p] = fit.scale;
    stiffness[p] = fit.stiffness;
  }
  const Floats unit = fit_unit({wishes, stiffness, parts}, multipliers, unit_factor);

  ScaledParts result;
  result.half = unit / unit_factor;
  for (int p = 0; p < parts; ++p) {
    const Run part = block.part(p, part_size);
    const Floats nearest = multipliers.nearest(divide(wishes[p], unit));
    Floats best = nearest, least = splat(kInfinity);
    try_within(reach_of(block, farthest(multipliers) / Multipliers::kStep), [&](float away) {
      const Floats trial = multipliers.nearest(nearest + away * Multipliers::kStep);
      const Floats error = levels.residuals(part, trial * unit).rr;
      best = error < least ? trial : best;
      least = min(error, least);
    });
    const int place = block.place_of(p, part_size);
    result.multipliers[place] = multipliers.code(best);
    levels.assign(part, best * unit, result.codes + place * part_size);
  }
  return result;
}

// decoded = scale_unit * scales[part] * code - minimum_unit * minimums[part]
struct AffineParts {
  Floats scale_unit, minimum_unit;
  Ints scales[kMostParts], minimums[kMostParts];
  Ints codes[kSuperBlock];
};

inline AffineParts fit_affine_parts(Run block,
                                    int part_size,
                                    Integers codes,
                                    Integers multipliers) {
  const int parts = block.size / part_size;
  Floats scales[kMostParts], minimums[kMostParts];
  Floats spreads[kMostParts], totals[kMostParts], mean_codes[kMostParts];
  for (int p = 0; p < parts; ++p) {
    const Run part = block.part(p, part_size);
    const Affine wish = fit_affine(part, codes, BoundedAffine{multipliers.high * kLargestHalf});
    const AffineResiduals sums = affine_residuals(part, codes, wish);
    scales[p] = wish.scale;
    minimums[p] = -wish.offset;
    // An offset of zero cannot rise to follow the scale.
    spreads[p] = wish.offset < 0 ? sums.code_spread() : sums.qq;
    totals[p] = sums.total;
    mean_codes[p] = sums.mean_code();
  }

  AffineParts result;
  const Floats scale_unit = result.scale_unit = fit_unit({scales, spreads, parts}, multipliers);
  // The minimum that keeps a part's weighted mean where it was, under a rounded scale.
  const auto minimum_for = [&](int p, Floats multiplier) {
    return minimums[p] + (multiplier * scale_unit - scales[p]) * mean_codes[p];
  };
  Floats nearest[kMostParts], followers[kMostParts];
  for (int p = 0; p < parts; ++p) {
    nearest[p] = multipliers.nearest(divide(scales[p], scale_unit));
    followers[p] = max(minimum_for(p, nearest[p]), Floats{});
  }
  const Floats minimum_unit = result.minimum_unit =
      fit_unit({followers, totals, parts}, multipliers);

  const int reach = reach_of(block, multipliers.high);
  for (int p = 0; p < parts; ++p) {
    const Run part = block.part(p, part_size);
    Floats best_scale{}, best_minimum{}, least = splat(kInfinity);
    try_within(reach, [&](float away) {
      const Floats scale = multipliers.nearest(nearest[p] + away);
      const Floats wanted = divide(minimum_for(p, scale), minimum_unit);
      const Floats below = multipliers.nearest(wanted - 0.5f);
      for (int step = -(reach / 2); step <= 1 + reach / 2; ++step) {
        const Floats minimum = multipliers.nearest(below + float(step));
        const Affine trial = {scale * scale_unit, -minimum * minimum_unit};
        const Floats error = affine_residuals(part, codes, trial).rr;
        best_scale = error < least ? scale : best_scale;
        best_minimum = error < least ? minimum : best_minimum;
        least = min(error, least);
      }
    });
    const int place = block.place_of(p, part_size);
    result.scales[place] = to_ints(best_scale);
    result.minimums[place] = to_ints(best_minimum);
    const Affine best = {best_scale * scale_unit, -best_minimum * minimum_unit};
    assign_affine(part, codes, best, result.codes + place * part_size);
  }
  return result;
}

}  // namespace metalq::encoders
