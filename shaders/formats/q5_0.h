// Q5_0: a half scale d, then five-bit codes. A value is (code - 16) * d.
#include "formats/five_bits.h"

struct Q5_0_Layout {
  using Codebook = NoCodebook;
  using Slice = SliceShape<4>;
  using Fields = CodeFields<5, 16, 32>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<22> block = block_at<22>(row, group);
    return {five_bit_codes(block, 2, run), {}, low_half(halfword_at(block)), 0.0f};
  }
};

using Q5_0 = LinearCodes<Q5_0_Layout>;
