// Q2_K: a byte for every sixteen values, with nibbles for the scale and the minimum; two-bit planes
// of codes; then the float16 factors of the scales and of the minima.
#pragma once

#include "k_family.h"

namespace metalq {

struct Q2_K : Q2_K_Block {
  static constexpr int kMinCode = 0, kMaxCode = 3;
  using Run = DecodedRun<16, true>;

  Planes<2> codes;
  Quad nibbles;
  Factors factors;

  METALQ_INLINE explicit Q2_K(Panel block)
      : codes(block.from(16)), nibbles(block.quad(0)), factors(block.quad(68)[3]) {}

  METALQ_INLINE Run run(int index) {
    Run run{};
    UNROLL for (int group = 0; group < 2; ++group) {
      const int first = 16 * (index % 2) + 8 * group;
      run.scale[group] = factors.scale(word_field(nibbles[index / 2], first, 4));
      run.offset[group] = factors.offset(word_field(nibbles[index / 2], first + 4, 4));
    }
    codes.reach(index);
    UNROLL for (int word = 0; word < kRunWords; ++word) { run.codes[word] = codes.bits(word); }
    return run;
  }
};

}  // namespace metalq
