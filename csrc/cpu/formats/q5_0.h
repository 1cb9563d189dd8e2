// Q5_0: a float16 scale, the fifth bits of 32 values, then their low nibbles in Q4_0's order. Each
// is stored plus sixteen.
#pragma once

#include "../decoder.h"

namespace metalq {

struct Q5_0 : Q5_0_Block {
  static constexpr int kMinCode = -16, kMaxCode = 15;
  using Run = DecodedRun<32, false>;

  Panel block;

  METALQ_INLINE explicit Q5_0(Panel block) : block(block) {}

  METALQ_INLINE Run run(int) const {
    Run run{};
    const Quad head = block.quad(0), nibbles = block.quad(6);
    run.scale[0] = low_float16(head[0]);
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      const int flags = 4 + word;  // in nibbles, from the start of the block
      run.codes[word] =
          add_by_nibble(split_nibbles(nibbles, word), 16, head[flags / 8], flags % 8) - 16;
    }
    return run;
  }
};

}  // namespace metalq
