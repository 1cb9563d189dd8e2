// The search for a run's scale, where decoded = scale * level.
#pragma once

#include <initializer_list>

#include "run.h"

namespace metalq::encoders {

// Trial scales, each given as the level on which it puts the run's anchor. Trials beyond the last
// level clip. Whole levels are among them, so that values on the format's lattice stay there.
struct Sweep {
  float first, step;
  int count;
};
using Sweeps = std::initializer_list<Sweep>;

struct ScaleFit {
  Floats scale{};
  Floats error = splat(kInfinity);
  // The error grows by this times the square of a change in the scale.
  Floats stiffness{};
};

// Each trial picks levels, and least squares then gives those levels their best scale. `storable`
// turns a scale into one that the format can hold.
template <class Levels, class Storable>
ScaleFit fit_scale(Run run, const Levels& levels, Sweeps sweeps, Storable storable) {
  ScaleFit best;
  const auto attempt = [&](Floats wanted) {
    const Floats trial = storable(wanted);
    const Residuals sums = levels.residuals(run, trial);
    const Floats scale = storable(trial + sums.best_scale_change());
    const Floats error = sums.error_after(scale - trial);
    const Ints wins = error < best.error;
    best = {wins ? scale : best.scale, wins ? error : best.error, wins ? sums.qq : best.stiffness};
  };
  const Floats anchor = levels.anchor(run);
  for (const Sweep& sweep : sweeps) {
    for (int i = 0; i < sweep.count; ++i) attempt(anchor * (1 / (sweep.first + i * sweep.step)));
  }
  attempt(best.scale);
  return best;
}

template <class Levels>
Floats fit_half_scale(Run run, const Levels& levels, Sweeps sweeps) {
  return fit_scale(run, levels, sweeps, [](Floats scale) { return half_scale(scale); }).scale;
}

}  // namespace metalq::encoders
