// IQ4_NL: Q4_0's layout. A value is level[code] * d.
#include "codebooks/iq4_nl.h"
#include "codes.h"

struct IQ4_NL_Layout {
  using Codebook = CodebookOf<IQ4_NL_Table>;
  using Slice = SliceShape<1, 2, 2>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<18> block = block_at<18>(row, group);
    const float scale = low_half(halfword_at(block));
    return {two_words_at(block + (2 + 8 * (run % 2))), 4 * (run / 2), scale, 0.0f};
  }
};

using IQ4_NL = LevelCodes<IQ4_NL_Layout>;
