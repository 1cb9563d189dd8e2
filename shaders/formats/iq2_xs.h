// IQ2_XS: a half d; a halfword for each run, of a nine-bit index and seven signs; an s for every 16
// values.
#include "codebooks/iq2_xs.h"
#include "formats/grids.h"

struct IQ2_XS_Layout {
  using Codebook = SignedGrid<IQ2_XS_Table, 7>;
  using Slice = SliceShape<4>;
  using Fields = CodeFields<7, Codebook::ZERO, 16>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<74> block = block_at<74>(row, group / 8);
    const Index part = group % 8;
    const uint entry = halfword_at(block + (2 + 8 * part + 2 * run));
    const uint nibble = bit_field(byte_at(block + (66 + part)), 4 * (run / 2), 4);
    return {Codebook::eight_value_entry(row, bit_field(entry, 0, 9), entry >> 9),
            {},
            grid_scale(block, nibble, 0.125f),
            0.0f};
  }
};

using IQ2_XS = LinearCodes<IQ2_XS_Layout>;
