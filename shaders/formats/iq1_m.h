// IQ1_M: for each run a byte of its index; then a nibble, of three more bits and the shift; then
// four halfwords, each with three bits of s for every 16 values below a nibble of the half d.
#include "codebooks/iq1_m.h"
#include "formats/ternary_grid.h"

struct IQ1_M_Layout {
  using Codebook = TernaryGrid<IQ1_M_Table>;
  using Slice = SliceShape<4>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<56> block = block_at<56>(row, group / 8);
    const Index part = group % 8;
    const uint high = halfword_at(block + (32 + 2 * part)) << 8 >> whole(4 * run);
    const uint index = byte_at(block + (4 * part + run)) | (high & 0x700u);
    const uint2 scales = two_words_at(block + 48);
    const uint tops = (scales.x >> 12 & 0x000F000Fu) | (scales.y >> 4 & 0x0F000F00u);
    const uint own = halfword_at(block + (48 + 2 * (part / 2))) >> whole(6 * (part % 2));
    return {Codebook::entry(row, index, (high & 0x800u) != 0),
            {},
            low_half(tops | tops >> 12) * float(2 * bit_field(own, 3 * (run / 2), 3) + 1),
            0.0f};
  }
};

using IQ1_M = LevelCodes<IQ1_M_Layout, ByQuad<16>>;
