// Q4_1: halves d and m, then nibbles as in Q4_0. A value is code * d + m.
#include "codes.h"

struct Q4_1_Layout {
  using Codebook = NoCodebook;
  using Slice = SliceShape<4>;
  using Fields = CodeFields<4, 0, 32, true>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<20> block = block_at<20>(row, group);
    const uint factors = word_at(block);
    return {two_words_at(block + (4 + 8 * (run % 2))), 4 * (run / 2), low_half(factors),
            low_half(factors >> 16)};
  }
};

using Q4_1 = LinearCodes<Q4_1_Layout>;
