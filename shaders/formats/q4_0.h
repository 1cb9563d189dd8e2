// Q4_0: a half scale d, then 16 bytes. Byte j holds value j in its low nibble and value j + 16 in
// its high one. A value is (code - 8) * d.
#include "codes.h"

struct Q4_0_Layout {
  using Codebook = NoCodebook;
  using Slice = SliceShape<1, 2, 2>;
  using Fields = CodeFields<4, 8, 32>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<18> block = block_at<18>(row, group);
    const float scale = low_half(halfword_at(block));
    return {two_words_at(block + (2 + 8 * (run % 2))), 4 * (run / 2), scale, 0.0f};
  }
};

using Q4_0 = LinearCodes<Q4_0_Layout>;
