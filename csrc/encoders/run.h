// Values that share a scale, and how much the error of each one counts.
#pragma once

#include "lanes.h"

namespace metalq::encoders {

constexpr int kSuperBlock = 256;
constexpr int kMostParts = 16;

// Every search minimises the sum of weights[i] * (values[i] - decoded[i])^2.
struct Run {
  const Floats* values;
  const Floats* weights;
  int size;

  Run part(int index, int part_size) const {
    return {values + index * part_size, weights + index * part_size, part_size};
  }

  Floats lowest() const {
    Floats found = values[0];
    for (int i = 1; i < size; ++i) found = min(found, values[i]);
    return found;
  }

  Floats highest() const {
    Floats found = values[0];
    for (int i = 1; i < size; ++i) found = max(found, values[i]);
    return found;
  }

  // The value of the largest magnitude, with its sign.
  Floats extreme() const {
    const Floats low = lowest(), high = highest();
    return -low > high ? low : high;
  }
};

// Weighted sums over a run, of its levels q and its residuals r = value - scale * q. They give the
// error of the same levels under any other scale, and unlike sums of values they do not cancel.
struct Residuals {
  Floats rr{}, rq{}, qq{};

  METALQ_INLINE void add(Floats weight, Floats residual, Floats level) {
    const Floats weighted = weight * residual;
    rr = multiply_add(weighted, residual, rr);
    rq = multiply_add(weighted, level, rq);
    qq = multiply_add(weight * level, level, qq);
  }

  Floats best_scale_change() const { return divide(rq, qq); }
  Floats error_after(Floats scale_change) const {
    return rr + scale_change * (scale_change * qq - 2 * rq);
  }
};

}  // namespace metalq::encoders
