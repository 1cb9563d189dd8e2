// Activations prepared for multiplying by codes that are masked in place and never shifted.
#include "run.h"

template <uint COUNT>
struct Slice {
  // Each divided by the place value of its code, and lifted for `masked_to_float`.
  float values[COUNT];
  // Their sum, in the unit of those products: a block's offset costs one multiply.
  float sum;
  // Takes a sum of products back to the true scale, through `lower`.
  float unit;
};

// Reads two runs, `distance` apart. Layout::position(i) is the bit at which value i's code starts.
template <typename Layout, typename T>
inline Slice<2 * RUN_VALUES> prepare_two_runs(const device T* x, uint k, uint distance) {
  constexpr uint COUNT = 2 * RUN_VALUES;
  Slice<COUNT> slice;
  widen(read_run<true>(x, k, 0), slice.values);
  widen(read_run<true>(x, k + distance, 0), slice.values + RUN_VALUES);
  const Lift lift = choose_lift<T, COUNT>(slice.values);
  float sum = 0.0f;
  UNROLL for (uint i = 0; i < COUNT; ++i) {
    sum += slice.values[i];
    slice.values[i] *= lift.gain * (1.0f / float(1u << Layout::position(i)));
  }
  slice.sum = sum * (lift.gain * masked_to_float(1));
  slice.unit = lift.unit;
  return slice;
}
