// What generated code uses to pass buffers and positions to a kernel's parameters.
#pragma once

#include "metal_types.h"

namespace metal_sim {

template <int kIndex, typename Function>
struct Signature;

template <int kIndex, typename... Parameters>
struct Signature<kIndex, void(Parameters...)> {
  using Type = __type_pack_element<kIndex, Parameters...>;
};

template <typename Parameter>
struct Buffer {
  static_assert(sizeof(Parameter) == 0,
                "a buffer is a pointer or reference in the device or constant address space");
};

#define METAL_SIM_BUFFERS(space, writable)                           \
  template <typename T>                                              \
  struct Buffer<space T*> {                                          \
    static Binding binding() { return {true, writable, 0}; }         \
    static space T* at(Word address) { return (space T*)address; }   \
  };                                                                 \
                                                                     \
  template <typename T>                                              \
  struct Buffer<space T&> {                                          \
    static Binding binding() { return {true, writable, sizeof(T)}; } \
    static space T& at(Word address) { return *(space T*)address; }  \
  };

METAL_SIM_BUFFERS(device, !__is_const(T))
METAL_SIM_BUFFERS(constant, false)

template <typename T>
T position(const thread unsigned (&axes)[3]) {
  static_assert(METAL_SIM_IS(T, uint) || METAL_SIM_IS(T, ushort), "a position is uint or ushort");
  static_assert(Shape<T>::kWidth <= 3, "a position has at most three axes");
  Element<T> narrowed[4] = {Element<T>(axes[0]), Element<T>(axes[1]), Element<T>(axes[2])};
  T result;
  __builtin_memcpy(&result, narrowed, sizeof result);
  return result;
}

template <typename T>
T position(unsigned index) {
  static_assert(__is_same(T, uint) || __is_same(T, ushort), "an index is a scalar uint or ushort");
  return T(index);
}

template <typename A, typename B>
void require_same_width() {
  static_assert(int(Shape<A>::kWidth) == int(Shape<B>::kWidth),
                "position attributes must be all scalars or all vectors of one width");
}

template <typename Array>
threadgroup Array& threadgroup_array(unsigned index, Word alignment) {
  if (alignment < alignof(Array)) alignment = alignof(Array);
  return *(threadgroup Array*)metal_sim_threadgroup_array(index, sizeof(Array), alignment);
}

}  // namespace metal_sim
