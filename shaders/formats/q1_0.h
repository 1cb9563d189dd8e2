// Q1_0: a half scale d, then a bit for each of 128 values, in order. A value is d if its bit is
// set, and -d if not.
#include "formats/half_quads.h"

struct Signs {
  INLINE static float at(uint nibble, uint i) { return (nibble >> i & 1u) == 0 ? -1.0f : 1.0f; }
};

struct Q1_0_Layout {
  using Codebook = HalfQuads<Signs, 16>;
  using Slice = SliceShape<4>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<18> block = block_at<18>(row, group / 4);
    const uint bits = halfword_at(block + (2 + 4 * (group % 4) + 2 * (run / 2)));
    const Index first = 8 * (run % 2);
    return {uint2(bit_field(bits, first, 4), bit_field(bits, 4 + first, 4)),
            {},
            low_half(halfword_at(block)),
            0.0f};
  }
};

using Q1_0 = LevelCodes<Q1_0_Layout, ByQuad<32>>;
