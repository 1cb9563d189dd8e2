// NVFP4: four eight-bit floats, each the scale of 16 values; then eight bytes for each scale, whose
// low nibbles come first. The levels are MXFP4's, so a scale is halved. In the scaled form, that is
// also multiplied by the float which follows the row's blocks.
#include "codebooks/mxfp4.h"
#include "codes.h"

template <bool IS_SCALED>
struct NVFP4_Layout {
  using Codebook = CodebookOf<MXFP4_Table>;
  using Slice = SliceShape<2>;

  // Four bits of exponent and three of mantissa. As in ggml, the sign is ignored and NaN is zero.
  INLINE static float halved(uint byte) {
    const uint bits = byte == 127 ? 0u : byte & 127u;
    const float normal = as_type<float>((bits << 20) + (119u << 23));
    // With no exponent, that has a leading one too many, in a unit that is half too small.
    return bits < 8 ? fma(normal, 2.0f, -0x1p-7f) : normal;
  }

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<36> block = block_at<36>(row, group / 2);
    const Index part = 2 * (group % 2) + run / 2;
    float scale = halved(byte_at(block + part));
    if (IS_SCALED) scale *= tail_scale<64, 36>(row);
    return {two_words_at(block + (4 + 8 * part)), 4 * (run % 2), scale, 0.0f};
  }
};

using NVFP4 = LevelCodes<NVFP4_Layout<false>>;
using NVFP4_SCALED = LevelCodes<NVFP4_Layout<true>>;
