// Q2_0: a half scale d, then 64 two-bit codes in order. A value is (code - 1) * d.
#include "codes.h"

struct Q2_0_Layout {
  using Codebook = NoCodebook;
  using Slice = SliceShape<4>;
  using Fields = CodeFields<2, 1, 64, false, 2>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<18> block = block_at<18>(row, group / 2);
    const uint codes = halfword_at(block + (2 + 8 * (group % 2) + 2 * run));
    return {uint2(codes, 0u), {}, low_half(halfword_at(block)), 0.0f};
  }
};

using Q2_0 = LinearCodes<Q2_0_Layout>;
