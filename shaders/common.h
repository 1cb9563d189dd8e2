// Names that every shader shares.
#include <metal_stdlib>
using namespace metal;

// compat/ has NVIDIA's spelling of these.
#ifndef UNROLL
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
// Arrays stay in registers, and runs share their loads, only where every helper is inlined.
#define INLINE inline __attribute__((always_inline))
#endif

constant constexpr uint LANES = 32;

// A row is cut into groups of 32 values, the unit that scales come in, and a group into runs.
constant constexpr uint RUN_VALUES = 8;
constant constexpr uint GROUP_RUNS = 4;
constant constexpr uint GROUP_VALUES = GROUP_RUNS * RUN_VALUES;

// A tile that is partly empty skips its tokens this many at a time.
constant constexpr uint LIVE_STEP = 16;

INLINE uint divide_up(uint count, uint step) {
  return (count + step - 1) / step;
}

// Parameters are all integers, so a float comes as its bits.
INLINE float float_param(long bits) {
  return as_type<float>(uint(bits));
}
