// Q2_0: a float16 scale, then 64 values of two bits in order, each stored plus one.
#pragma once

#include "../decoder.h"

namespace metalq {

struct Q2_0 : Q2_0_Block {
  static constexpr int kMinCode = -1, kMaxCode = 2;
  using Run = DecodedRun<32, false>;

  Floats scale;
  Quad pairs;

  METALQ_INLINE explicit Q2_0(Panel block) : scale(first_float16(block)), pairs(block.quad(2)) {}

  METALQ_INLINE Run run(int index) const {
    Run run{};
    run.scale[0] = scale;
    UNROLL for (int half = 0; half < 2; ++half) {
      const Words planes = transposed(pairs[2 * index + half]);
      UNROLL for (int word = 0; word < 4; ++word) {
        run.codes[4 * half + word] = bit_field(planes, 2 * word, 2) - 1;
      }
    }
    return run;
  }

  // Pair i of byte j becomes pair j of byte i.
  static METALQ_INLINE Words transposed(Words words) {
    return exchange(exchange(words, 0x00CC00CC, 6), 0x0000F0F0, 12);
  }

  // Swaps the bits of `mask` with those `distance` above them.
  static METALQ_INLINE Words exchange(Words words, uint32_t mask, int distance) {
    const Words differing = (words ^ words >> distance) & mask;
    return words ^ differing ^ differing << distance;
  }
};

}  // namespace metalq
