// IQ4_NL: Q4_0's layout, with each nibble choosing one of sixteen levels.
#pragma once

#include "levels.h"

namespace metalq {

struct IQ4_NL : IQ4_NL_Block {
  static constexpr int kMinCode = -127, kMaxCode = 127;
  using Run = DecodedRun<32, false>;
  static inline Levels codebook;

  Panel block;

  METALQ_INLINE explicit IQ4_NL(Panel block) : block(block) {}

  METALQ_INLINE Run run(int) const {
    Run run{};
    run.scale[0] = first_float16(block);
    codebook.decode(block.quad(2), run.codes);
    return run;
  }
};

}  // namespace metalq
