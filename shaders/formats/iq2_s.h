// IQ2_S: a half d; for each run, a byte of its index; a byte of signs; and the index's two high
// bits; then an s for every 16 values.
#include "codebooks/iq2_s.h"
#include "formats/grids.h"

struct IQ2_S_Layout {
  using Codebook = SignedGrid<IQ2_S_Table, 8>;
  using Slice = SliceShape<4>;
  using Fields = CodeFields<7, Codebook::ZERO, 16>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<82> block = block_at<82>(row, group / 8);
    const Index part = group % 8;
    const uint index = bit_field(word_at(block + (2 + 4 * part)), 8 * run, 8) |
                       bit_field(byte_at(block + (66 + part)), 2 * run, 2) << 8;
    const uint signs = bit_field(word_at(block + (34 + 4 * part)), 8 * run, 8);
    const uint nibble = bit_field(byte_at(block + (74 + part)), 4 * (run / 2), 4);
    return {Codebook::eight_value_entry(row, index, signs),
            {},
            grid_scale(block, nibble, 0.125f),
            0.0f};
  }
};

using IQ2_S = LinearCodes<IQ2_S_Layout>;
