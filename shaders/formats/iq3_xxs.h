// IQ3_XXS: a half d, two index bytes for each run, then for each group a word of signs and s as in
// IQ2_XXS.
#include "codebooks/iq3_xxs.h"
#include "formats/grids.h"

struct IQ3_XXS_Layout {
  using Codebook = SignedGrid<IQ3_XXS_Table, 7>;
  using Slice = SliceShape<4>;
  using Fields = CodeFields<7, Codebook::ZERO, 32>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<98> block = block_at<98>(row, group / 8);
    const Index part = group % 8;
    const uint indices = halfword_at(block + (2 + 8 * part + 2 * run));
    const uint shared = word_at(block + (66 + 4 * part));
    const uint signs = bit_field(shared, 7 * run, 7);
    return {Codebook::four_value_entries(row, indices & 255u, indices >> 8, signs),
            {},
            grid_scale(block, shared >> 28, 0.25f),
            0.0f};
  }
};

using IQ3_XXS = LinearCodes<IQ3_XXS_Layout>;
