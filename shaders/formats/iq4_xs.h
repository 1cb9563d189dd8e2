// IQ4_XS: a half d; a six-bit s for each group, as a halfword of high bit pairs and a word of low
// nibbles; then each group's codes as in IQ4_NL. A value is level[code] * d * (s - 32).
#include "codebooks/iq4_nl.h"
#include "codes.h"

struct IQ4_XS_Layout {
  using Codebook = CodebookOf<IQ4_NL_Table>;
  using Slice = SliceShape<4>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<136> block = block_at<136>(row, group / 8);
    const Index part = group % 8;
    const uint2 head = two_words_at(block);
    const uint factor = bit_field(head.y, 4 * part, 4) | bit_field(head.x, 16 + 2 * part, 2) << 4;
    return {two_words_at(block + (8 + 16 * part + 8 * (run % 2))), 4 * (run / 2),
            low_half(head.x) * (float(factor) - 32.0f), 0.0f};
  }
};

using IQ4_XS = LevelCodes<IQ4_XS_Layout>;
