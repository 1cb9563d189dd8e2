// RMSNorm in two halves, so that a product can come between them: values meet their weights as they
// are read, and the sum is scaled afterwards.
#include "common.h"

template <bool IS_ON, bool ONE_PLUS>
struct Normalisation {
  enum : uint { ON = IS_ON };

  INLINE static float weighed(float value, float weight) {
    return ONE_PLUS ? fma(value, weight, value) : value * weight;
  }

  template <uint COUNT>
  INLINE static void weigh(thread float* values,
                           const thread float* weights,
                           thread float& squares) {
    UNROLL for (uint i = 0; i < COUNT; ++i) {
      squares = fma(values[i], values[i], squares);
      values[i] = weighed(values[i], weights[i]);
    }
  }

  INLINE static float scale(float squares, uint width, float eps) {
    return ON ? rsqrt(squares / float(width) + eps) : 1.0f;
  }
};

using NoNorm = Normalisation<false, false>;
using RmsNorm = Normalisation<true, false>;
using OnePlusRmsNorm = Normalisation<true, true>;
