// Apple overloads these for each type, so mixed arguments are ambiguous there. Deducing a single
// type refuses the same calls. None takes bfloat.
#pragma once

#include "metal_types.h"

#define NAN __builtin_nanf("")
#define INFINITY __builtin_inff()

namespace metal {

template <typename A, typename B>
constant constexpr bool is_same_v = __is_same(A, B);

template <typename T>
metal_sim::Require<METAL_SIM_IS_REAL(T) || METAL_SIM_IS_INTEGER(T), T> min(T a, T b) {
  // The builtin promotes a narrow scalar to int.
  return T(__builtin_elementwise_min(a, b));
}

template <typename T>
metal_sim::Require<METAL_SIM_IS_REAL(T) || METAL_SIM_IS_INTEGER(T), T> max(T a, T b) {
  return T(__builtin_elementwise_max(a, b));
}

template <typename T>
metal_sim::Require<METAL_SIM_IS_REAL(T), T> fma(T a, T b, T c) {
  return __builtin_elementwise_fma(a, b, c);
}

template <typename T>
metal_sim::Require<__is_same(T, uint), T> popcount(T bits) {
  return T(__builtin_popcount(bits));
}

template <typename T>
metal_sim::Require<METAL_SIM_IS(T, float), T> exp(T value) {
  return __builtin_expf(value);
}

template <typename T>
metal_sim::Require<METAL_SIM_IS(T, float), T> exp2(T value) {
  return __builtin_exp2f(value);
}

template <typename T>
metal_sim::Require<METAL_SIM_IS(T, float), T> sqrt(T value) {
  return __builtin_sqrtf(value);
}

template <typename T>
metal_sim::Require<METAL_SIM_IS(T, float), T> rsqrt(T value) {
  return 1.0f / __builtin_sqrtf(value);
}

template <typename T>
metal_sim::Require<METAL_SIM_IS_REAL(T), T> fabs(T value) {
  return __builtin_elementwise_abs(value);
}

template <typename T>
metal_sim::Require<METAL_SIM_IS_REAL(T) || METAL_SIM_IS(T, int) || METAL_SIM_IS(T, long), T> abs(
    T value) {
  return __builtin_elementwise_abs(value);
}

template <typename T>
metal_sim::Require<(METAL_SIM_IS_REAL(T) || METAL_SIM_IS_INTEGER(T)) && __is_scalar(T), T> select(
    T if_false, T if_true, bool condition) {
  return condition ? if_true : if_false;
}

template <typename T>
metal_sim::Require<__is_same(T, float), T> floor(T value) {
  return __builtin_floorf(value);
}

namespace precise {

template <typename T>
metal_sim::Require<__is_same(T, float), T> log(T value) {
  return __builtin_logf(value);
}

template <typename T>
metal_sim::Require<__is_same(T, float), T> sin(T value) {
  return __builtin_sinf(value);
}

template <typename T>
metal_sim::Require<__is_same(T, float), T> cos(T value) {
  return __builtin_cosf(value);
}

template <typename T>
metal_sim::Require<__is_same(T, float), T> tanh(T value) {
  return __builtin_tanhf(value);
}

template <typename T>
metal_sim::Require<__is_same(T, float), T> pow(T base, T exponent) {
  return __builtin_powf(base, exponent);
}

}  // namespace precise

}  // namespace metal
