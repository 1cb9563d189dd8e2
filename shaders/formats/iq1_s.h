// IQ1_S: a half d; for each run, a byte of its index; then for each group a halfword: three more
// bits of each run's index, three of s, and the shift.
#include "codebooks/iq1_s.h"
#include "formats/ternary_grid.h"

struct IQ1_S_Layout {
  using Codebook = TernaryGrid<IQ1_S_Table>;
  using Slice = SliceShape<4>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<50> block = block_at<50>(row, group / 8);
    const Index part = group % 8;
    const uint high = halfword_at(block + (34 + 2 * part));
    const uint low = byte_at(block + (2 + 4 * part + run));
    const uint index = low | (high << 8 >> whole(3 * run) & 0x700u);
    return {Codebook::entry(row, index, high >= 0x8000u),
            {},
            low_half(halfword_at(block)) * float((high >> 11 & 14u) | 1u),
            0.0f};
  }
};

using IQ1_S = LevelCodes<IQ1_S_Layout, ByQuad<32>>;
