// IQ2_XXS: a half d, then for each group four index bytes and a word of four sets of seven signs,
// topped by s.
#include "codebooks/iq2_xxs.h"
#include "formats/grids.h"

struct IQ2_XXS_Layout {
  using Codebook = SignedGrid<IQ2_XXS_Table, 7>;
  using Slice = SliceShape<4>;
  using Fields = CodeFields<7, Codebook::ZERO, 32>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<66> block = block_at<66>(row, group / 8);
    const uint2 words = two_words_at(block + (2 + 8 * (group % 8)));
    const uint signs = bit_field(words.y, 7 * run, 7);
    return {Codebook::eight_value_entry(row, bit_field(words.x, 8 * run, 8), signs),
            {},
            grid_scale(block, words.y >> 28, 0.125f),
            0.0f};
  }
};

using IQ2_XXS = LinearCodes<IQ2_XXS_Layout>;
