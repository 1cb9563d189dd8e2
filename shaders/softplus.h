// log(1 + e^x), which keeps a recurrent layer's time step positive.
#include "common.h"

// Metal has no log1p. The quotient undoes the rounding of the sum.
INLINE float log_one_plus(float value) {
  const float sum = 1.0f + value;
  if (sum == 1.0f || sum == INFINITY) return value;
  return precise::log(sum) * (value / (sum - 1.0f));
}

INLINE float softplus(float value) {
  return value > 20.0f ? value : log_one_plus(exp(value));
}
