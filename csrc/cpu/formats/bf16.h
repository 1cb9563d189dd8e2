// Unquantised bfloat16 weights: the upper half of a float32.
#pragma once

#include "../decoder.h"
#include "../kernels.h"

namespace metalq {

struct BF16 : BF16_Block {
  static constexpr FloatType kType = FloatType::kBFloat16;

  static METALQ_INLINE Floats first(Words pair) { return Floats(pair << 16); }
  static METALQ_INLINE Floats second(Words pair) { return Floats(pair & 0xFFFF0000); }
};

}  // namespace metalq
