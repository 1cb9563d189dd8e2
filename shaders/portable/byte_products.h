// Products of float queries with rows of bytes, where a target has matrix units for integers.
// Metal has none, so attention multiplies them in its lanes.
#include "common.h"

constant constexpr bool HAS_BYTE_PRODUCTS = false;

template <uint SIZE, uint HEADS, uint SIMDGROUPS>
struct ByteProducts {
  INLINE static void multiply(
      const device uchar*, uint, const device float*, float, threadgroup float*, uint, uint) {}
};
