// Q8_0: a half scale d, then 32 signed bytes. A value is code * d.
#include "codes.h"

struct Q8_0_Layout {
  using Codebook = NoCodebook;
  using Slice = SliceShape<2>;
  using Fields = CodeFields<8, 128, 32>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<34> block = block_at<34>(row, group);
    const uint2 codes = straddling_words_at<false>(block + (2 + 8 * run));
    // Flipping the sign bit gives code + 128, which a mask alone can pick out.
    const uint signs = 128 * EACH_BYTE;
    return {uint2(codes.x ^ signs, codes.y ^ signs), {}, low_half(halfword_at(block)), 0.0f};
  }
};

using Q8_0 = LinearCodes<Q8_0_Layout>;
