// Q3_K: one-bit planes of third bits; two-bit planes of low bits; twelve bytes with a six-bit scale
// for every sixteen values; then their float16 factor. Codes are stored plus four, and scales plus
// 32.
#pragma once

#include "k_family.h"

namespace metalq {

struct Q3_K : Q3_K_Block {
  static constexpr int kMinCode = -4, kMaxCode = 3;
  using Run = DecodedRun<16, false>;

  Planes<1> high;
  Planes<2> low;
  Floats factor;
  Quad scales;

  METALQ_INLINE explicit Q3_K(Panel block)
      : high(block), low(block.from(32)), factor(last_float16(block, kBlockBytes)) {
    // Words 1 and 2 hold the scales' low nibbles, and word 3 their high pairs.
    const Quad packed = block.quad(92);
    UNROLL for (int word = 0; word < 4; ++word) {
      const Bytes low = bit_field(packed[1 + word % 2], 4 * (word / 2), 4);
      scales[word] = Words((low | bit_field(packed[3], 2 * word, 2, 4)) - 32);
    }
  }

  METALQ_INLINE Run run(int index) {
    Run run{};
    set_signed_scales(run, factor, scales, index);
    low.reach(index);
    high.reach(index);
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      run.codes[word] = high.add_to(low.bits(word), word, 4) - 4;
    }
    return run;
  }
};

}  // namespace metalq
