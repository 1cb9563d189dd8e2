// Q5_1: a float16 scale and offset, the fifth bits of 32 values, then their low nibbles in Q4_0's
// order.
#pragma once

#include "../decoder.h"

namespace metalq {

struct Q5_1 : Q5_1_Block {
  static constexpr int kMinCode = 0, kMaxCode = 31;
  using Run = DecodedRun<32, true>;

  Panel block;

  METALQ_INLINE explicit Q5_1(Panel block) : block(block) {}

  METALQ_INLINE Run run(int) const {
    Run run{};
    const Quad head = block.quad(0), nibbles = block.quad(8);
    run.scale[0] = low_float16(head[0]);
    run.offset[0] = low_float16(head[0] >> 16);
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      run.codes[word] = add_by_nibble(split_nibbles(nibbles, word), 16, head[1], word);
    }
    return run;
  }
};

}  // namespace metalq
