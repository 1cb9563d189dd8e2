// NVFP4: four eight-bit floats, each the scale of sixteen values; then eight bytes for each scale,
// whose low nibbles come first. The levels are MXFP4's, so a scale is halved.
#pragma once

#include "mxfp4.h"

namespace metalq {

struct NVFP4 : NVFP4_Block {
  static constexpr int kMinCode = MXFP4::kMinCode, kMaxCode = MXFP4::kMaxCode;
  using Run = DecodedRun<16, false>;

  Panel block;
  Words scales;

  METALQ_INLINE explicit NVFP4(Panel block) : block(block), scales(block.quad(0)[0]) {}

  METALQ_INLINE Run run(int index) const {
    Run run{};
    UNROLL for (int group = 0; group < 2; ++group) {
      run.scale[group] = halved(Words(word_field(scales, 16 * index + 8 * group, 8)));
    }
    MXFP4::codebook.decode(block.quad(4 + 16 * index), run.codes);
    std::swap(run.codes[2], run.codes[4]);
    std::swap(run.codes[3], run.codes[5]);
    return run;
  }

  // Four bits of exponent and three of mantissa. As in ggml, the sign is ignored and NaN is zero.
  static METALQ_INLINE Floats halved(Words byte) {
    return low_float16(byte == 0x7F ? Words{} : (byte & 0x7F) << 7) * 128.0f;
  }
};

}  // namespace metalq
