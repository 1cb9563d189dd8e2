// Q1_0: a float16 scale, then a bit for each of 128 values, in order: set for 1, and clear for -1.
#pragma once

#include "../decoder.h"

namespace metalq {

struct Q1_0 : Q1_0_Block {
  static constexpr int kMinCode = -1, kMaxCode = 1;
  using Run = DecodedRun<32, false>;

  Floats scale;
  Quad bits;

  METALQ_INLINE explicit Q1_0(Panel block) : scale(first_float16(block)), bits(block.quad(2)) {}

  METALQ_INLINE Run run(int index) const {
    Run run{};
    run.scale[0] = scale;
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      run.codes[word] = add_by_nibble(Bytes{}, 2, bits[index], word) - 1;
    }
    return run;
  }
};

}  // namespace metalq
