// MXFP4: an exponent byte e, then nibbles as in Q4_0. The levels are twice the values of a four-bit
// float, so a value is level[code] * 2^(e - 128).
#include "codebooks/mxfp4.h"
#include "codes.h"

struct MXFP4_Layout {
  using Codebook = CodebookOf<MXFP4_Table>;
  using Slice = SliceShape<1, 2, 2>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<17> block = block_at<17>(row, group);
    const uint exponent = byte_at(block);
    // The two smallest scales are subnormal.
    const uint bits = exponent < 2 ? 1u << 21 << exponent : (exponent - 1) << 23;
    return {two_words_at(block + (1 + 8 * (run % 2))), 4 * (run / 2), as_type<float>(bits), 0.0f};
  }
};

using MXFP4 = LevelCodes<MXFP4_Layout>;
