// The part of Metal that is built into its compiler: address spaces, scalars, vectors, as_type.
#pragma once

#include "../native/kernel_abi.h"

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
// The explicit instantiation of a kernel takes its decltype.
#pragma OPENCL EXTENSION __cl_clang_function_pointers : enable

// `constant` and `half` are OpenCL's keywords too.
#define device __global
#define threadgroup __local
#define thread __private

// Keywords of OpenCL that are ordinary names in Metal.
#define global global_
#define local local_
#define generic generic_
#define pipe pipe_
#define read_only read_only_
#define write_only write_only_
#define read_write read_write_

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef __bf16 bfloat;

namespace metal_sim {

template <typename T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

template <typename T>
struct Shape {
  using Element = T;
  enum { kWidth = 1 };
};

template <typename T, int N>
struct Shape<Vector<T, N>> {
  using Element = T;
  enum { kWidth = N };
};

template <typename T>
using Element = typename Shape<T>::Element;

template <bool kCondition, typename T>
struct Requirement {};

template <typename T>
struct Requirement<true, T> {
  using Type = T;
};

template <bool kCondition, typename T>
using Require = typename Requirement<kCondition, T>::Type;

// Each of these describes a scalar, or the elements of a vector.
#define METAL_SIM_IS(T, Scalar) __is_same(metal_sim::Element<T>, Scalar)
#define METAL_SIM_IS_REAL(T) (METAL_SIM_IS(T, float) || METAL_SIM_IS(T, half))
#define METAL_SIM_IS_INTEGER(T) (__is_integral(metal_sim::Element<T>) && !METAL_SIM_IS(T, bool))
#define METAL_SIM_IS_NUMBER(T) \
  (METAL_SIM_IS_REAL(T) || METAL_SIM_IS_INTEGER(T) || METAL_SIM_IS(T, bfloat))

// clang has no constructor syntax for vectors, so `float4(...)` is a macro that calls these.
template <typename V>
constexpr V construct(Element<V> all) {
  return all;
}

template <typename V, typename From>
Require<int(Shape<From>::kWidth) == int(Shape<V>::kWidth), V> construct(From from) {
  return __builtin_convertvector(from, V);
}

template <typename V>
constexpr Require<Shape<V>::kWidth == 2, V> construct(Element<V> x, Element<V> y) {
  return V{x, y};
}

template <typename V>
constexpr Require<Shape<V>::kWidth == 3, V> construct(Element<V> x, Element<V> y, Element<V> z) {
  return V{x, y, z};
}

template <typename V>
constexpr Require<Shape<V>::kWidth == 4, V> construct(Element<V> x,
                                                      Element<V> y,
                                                      Element<V> z,
                                                      Element<V> w) {
  return V{x, y, z, w};
}

template <typename V>
Require<Shape<V>::kWidth == 4, V> construct(Vector<Element<V>, 2> low, Vector<Element<V>, 2> high) {
  return V{low.x, low.y, high.x, high.y};
}

}  // namespace metal_sim

#define METAL_SIM_VECTORS(T)            \
  typedef metal_sim::Vector<T, 2> T##2; \
  typedef metal_sim::Vector<T, 3> T##3; \
  typedef metal_sim::Vector<T, 4> T##4;

METAL_SIM_VECTORS(char)
METAL_SIM_VECTORS(uchar)
METAL_SIM_VECTORS(ushort)
METAL_SIM_VECTORS(int)
METAL_SIM_VECTORS(uint)
METAL_SIM_VECTORS(ulong)
METAL_SIM_VECTORS(half)
METAL_SIM_VECTORS(float)

#define char2(...) metal_sim::construct<char2>(__VA_ARGS__)
#define char3(...) metal_sim::construct<char3>(__VA_ARGS__)
#define char4(...) metal_sim::construct<char4>(__VA_ARGS__)
#define uchar2(...) metal_sim::construct<uchar2>(__VA_ARGS__)
#define uchar3(...) metal_sim::construct<uchar3>(__VA_ARGS__)
#define uchar4(...) metal_sim::construct<uchar4>(__VA_ARGS__)
#define ushort2(...) metal_sim::construct<ushort2>(__VA_ARGS__)
#define ushort3(...) metal_sim::construct<ushort3>(__VA_ARGS__)
#define ushort4(...) metal_sim::construct<ushort4>(__VA_ARGS__)
#define int2(...) metal_sim::construct<int2>(__VA_ARGS__)
#define int3(...) metal_sim::construct<int3>(__VA_ARGS__)
#define int4(...) metal_sim::construct<int4>(__VA_ARGS__)
#define uint2(...) metal_sim::construct<uint2>(__VA_ARGS__)
#define uint3(...) metal_sim::construct<uint3>(__VA_ARGS__)
#define uint4(...) metal_sim::construct<uint4>(__VA_ARGS__)
#define ulong2(...) metal_sim::construct<ulong2>(__VA_ARGS__)
#define ulong3(...) metal_sim::construct<ulong3>(__VA_ARGS__)
#define ulong4(...) metal_sim::construct<ulong4>(__VA_ARGS__)
#define half2(...) metal_sim::construct<half2>(__VA_ARGS__)
#define half3(...) metal_sim::construct<half3>(__VA_ARGS__)
#define half4(...) metal_sim::construct<half4>(__VA_ARGS__)
#define float2(...) metal_sim::construct<float2>(__VA_ARGS__)
#define float3(...) metal_sim::construct<float3>(__VA_ARGS__)
#define float4(...) metal_sim::construct<float4>(__VA_ARGS__)

template <typename To, typename From>
To as_type(From value) {
  static_assert(METAL_SIM_IS_NUMBER(To) && METAL_SIM_IS_NUMBER(From),
                "as_type converts only scalars and vectors");
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of the same size");
  return __builtin_bit_cast(To, value);
}
