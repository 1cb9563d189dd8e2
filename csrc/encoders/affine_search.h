// The search for a run's scale and offset, where decoded = scale * code + offset.
#pragma once

#include "levels.h"

namespace metalq::encoders {

struct Affine {
  Floats scale{}, offset{};
};

METALQ_INLINE Affine choose(Ints first, const Affine& a, const Affine& b) {
  return {first ? a.scale : b.scale, first ? a.offset : b.offset};
}

// Adds the plain weighted sums of the residuals, the codes and 1.
struct AffineResiduals : Residuals {
  Floats r{}, q{}, total{};

  Floats mean_code() const { return divide(q, total); }

  // The stiffness of the scale when the offset follows it.
  Floats code_spread() const {
    const Floats spread = qq - q * mean_code();
    return spread > 1e-6f * qq ? spread : Floats{};
  }

  Floats best_offset_change() const {
    const Floats scale_change = divide(rq - r * mean_code(), code_spread());
    return divide(r - scale_change * q, total);
  }

  Floats best_scale_change(Floats offset_change) const {
    return divide(rq - offset_change * q, qq);
  }

  Floats error_after(Floats scale_change, Floats offset_change) const {
    return Residuals::error_after(scale_change) +
           offset_change * (offset_change * total + 2 * (scale_change * q - r));
  }
};

METALQ_INLINE AffineResiduals affine_residuals(Run run, Integers codes, Affine map) {
  const Floats per_scale = inverse(map.scale);
  AffineResiduals sums;
  for (int i = 0; i < run.size; ++i) {
    const Floats weight = run.weights[i], shifted = run.values[i] - map.offset;
    const Floats code = codes.nearest(shifted * per_scale);
    const Floats residual = multiply_add(-map.scale, code, shifted);
    sums.add(weight, residual, code);
    sums.r = multiply_add(weight, residual, sums.r);
    sums.q = multiply_add(weight, code, sums.q);
    sums.total += weight;
  }
  return sums;
}

inline void assign_affine(Run run, Integers codes, Affine map, Ints* out) {
  const Floats per_scale = inverse(map.scale);
  for (int i = 0; i < run.size; ++i) {
    const Floats x = (run.values[i] - map.offset) * per_scale;
    out[i] = codes.code(x);
    run.settle(i, multiply_add(map.scale, codes.nearest(x), map.offset));
  }
}

// What Q4_1 and Q5_1 can hold.
struct HalfAffine {
  Floats scale(Floats wanted) const { return half_scale(wanted); }
  Floats offset(Floats wanted) const { return nearest_half(wanted); }
  Floats start(Run run) const { return run.lowest(); }
};

// What a part of a K-quant can hold, before its multipliers are rounded.
struct BoundedAffine {
  float limit;

  Floats scale(Floats wanted) const { return clamp(wanted, 0, limit); }
  Floats offset(Floats wanted) const { return clamp(wanted, -limit, 0); }
  Floats start(Run run) const { return offset(run.lowest()); }
};

// Each trial lets the two ends of the run's range overhang the codes by some fraction of a step.
template <class Storable>
Affine fit_affine(Run run, Integers codes, Storable storable) {
  constexpr float kOverhangs[] = {0, 0.3f, -0.3f, 0.6f};
  constexpr int kRefinements = 2;

  Affine best;
  Floats least = splat(kInfinity);
  const auto attempt = [&](Affine trial) {
    const AffineResiduals sums = affine_residuals(run, codes, trial);
    const Floats offset = storable.offset(trial.offset + sums.best_offset_change());
    const Floats moved = offset - trial.offset;
    const Floats scale = storable.scale(trial.scale + sums.best_scale_change(moved));
    const Floats error = sums.error_after(scale - trial.scale, moved);
    best = choose(error < least, {scale, offset}, best);
    least = min(error, least);
  };
  const Floats start = storable.start(run), range = run.highest() - start;
  for (const float below : kOverhangs) {
    for (const float above : kOverhangs) {
      const Floats step = range * (1 / (codes.high + below + above));
      attempt({step, start + below * step});
    }
  }
  for (int i = 0; i < kRefinements; ++i) attempt(best);
  return best;
}

}  // namespace metalq::encoders
