// Unquantised float16 weights.
#pragma once

#include "../decoder.h"
#include "../kernels.h"

namespace metalq {

struct F16 : F16_Block {
  static constexpr FloatType kType = FloatType::kFloat16;

  static METALQ_INLINE Floats first(Words pair) { return low_float16(pair); }
  static METALQ_INLINE Floats second(Words pair) { return low_float16(pair >> 16); }
};

}  // namespace metalq
