// IQ3_S: a half d; for each run, two index bytes; their ninth bits; and a byte of signs; then an s
// for each group.
#include "codebooks/iq3_s.h"
#include "formats/grids.h"

struct IQ3_S_Layout {
  using Codebook = SignedGrid<IQ3_S_Table, 8>;
  using Slice = SliceShape<4>;
  using Fields = CodeFields<7, Codebook::ZERO, 32>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<110> block = block_at<110>(row, group / 8);
    const Index part = group % 8;
    const uint indices = halfword_at(block + (2 + 8 * part + 2 * run));
    const uint ninths = byte_at(block + (66 + part)) >> whole(2 * run);
    const uint first = (indices & 255u) | (ninths & 1u) << 8;
    const uint second = indices >> 8 | (ninths & 2u) << 7;
    const uint signs = bit_field(word_at(block + (74 + 4 * part)), 8 * run, 8);
    const uint nibble = bit_field(byte_at(block + (106 + part / 2)), 4 * (part % 2), 4);
    return {Codebook::four_value_entries(row, first, second, signs),
            {},
            grid_scale(block, nibble, 1.0f),
            0.0f};
  }
};

using IQ3_S = LinearCodes<IQ3_S_Layout>;
