// MXFP4: an exponent byte, then nibbles in Q4_0's order. The levels are twice the four-bit floats
// that they stand for, so the scale is 2^(exponent - 128).
#pragma once

#include "levels.h"

namespace metalq {

struct MXFP4 : MXFP4_Block {
  static constexpr int kMinCode = -12, kMaxCode = 12;
  using Run = DecodedRun<32, false, true>;
  static inline Levels codebook;

  Panel block;

  METALQ_INLINE explicit MXFP4(Panel block) : block(block) {}

  METALQ_INLINE Run run(int) const {
    Run run{};
    const Words exponent = block.quad(0)[0] & 0xFF;
    // Exponents 0 and 1 give subnormal scales, which are the mantissa's two highest bits.
    run.scale[0] = Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    codebook.decode(block.quad(1), run.codes);
    return run;
  }
};

}  // namespace metalq
