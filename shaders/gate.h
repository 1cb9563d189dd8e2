// What turns sums into outputs in a feed-forward layer. An output takes PARTS sums.
#include "common.h"

struct NoGate {
  enum : uint { PARTS = 1 };
  INLINE static float apply(float sum, float) { return sum; }
};

INLINE float logistic(float value) {
  return 1.0f / (1.0f + exp(-value));
}

struct SiluGate {
  enum : uint { PARTS = 2 };
  INLINE static float apply(float gate, float up) { return gate * logistic(gate) * up; }
};

struct GeluTanhGate {
  enum : uint { PARTS = 2 };
  // (1 + tanh(u)) / 2 is the logistic of 2u, which stays finite where a fast tanh gives NaN.
  INLINE static float apply(float gate, float up) {
    return gate * logistic(gate * fma(gate * gate, 0.0713548163f, 1.5957691216f)) * up;
  }
};

struct GeluGate {
  enum : uint { PARTS = 2 };
  // Metal has no erf. This is Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7.
  INLINE static float apply(float gate, float up) {
    const float z = fabs(gate) * 0.7071067812f;
    const float t = 1.0f / fma(z, 0.3275911f, 1.0f);
    float series = fma(t, 1.061405429f, -1.453152027f);
    series = fma(t, series, 1.421413741f);
    series = fma(t, series, -0.284496736f);
    series = fma(t, series, 0.254829592f);
    const float tail = 0.5f * t * series * exp(-z * z);
    return gate * (gate < 0.0f ? tail : 1.0f - tail) * up;
  }
};
