// Values that share a scale, and how much the error of each one counts.
#pragma once

#include "feedback.h"

namespace metalq::encoders {

constexpr int kSuperBlock = 256;
constexpr int kMostParts = 16;

// Every search minimises the sum of weights[i] * (values[i] - decoded[i])^2.
struct Run {
  const Floats* values;
  const Floats* weights;
  int size;
  // If there is one, it owns the values.
  Feedback* feedback = nullptr;

  Run part(int index, int part_size) const {
    return {values + index * part_size, weights + index * part_size, part_size, feedback};
  }

  // Where a super-block's part is stored.
  int place_of(int index, int part_size) const {
    const int per_turn = kTurn / part_size;
    return feedback ? feedback->places[index / per_turn] * per_turn + index % per_turn : index;
  }

  // An encoder calls this for every value in order, as it takes its code. Later values may change.
  METALQ_INLINE void settle(int index, Floats decoded) const {
    if (feedback) feedback->settle(values + index, decoded);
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
