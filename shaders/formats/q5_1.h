// Q5_1: halves d and m, then five-bit codes. A value is code * d + m.
#include "formats/five_bits.h"

struct Q5_1_Layout {
  using Codebook = NoCodebook;
  using Slice = SliceShape<4>;
  using Fields = CodeFields<5, 0, 32, true>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<24> block = block_at<24>(row, group);
    const uint factors = word_at(block);
    return {five_bit_codes(block, 4, run), {}, low_half(factors), low_half(factors >> 16)};
  }
};

using Q5_1 = LinearCodes<Q5_1_Layout>;
