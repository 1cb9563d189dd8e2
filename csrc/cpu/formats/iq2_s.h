// IQ2_S: a float16 factor; the low bytes of 32 indices; a sign bit for each value; the indices'
// high pairs; then a scale nibble for every sixteen values.
#pragma once

#include "grid.h"

namespace metalq {

struct IQ2_S : IQ2_S_Block {
  static constexpr int kMinCode = -43, kMaxCode = 43;
  using Run = DecodedRun<16, false>;
  static inline Grid<8, 1024> codebook;

  Floats factor;
  Quad tail;  // two words of high pairs, and two of scales
  std::array<Words, 8> signs;
  GridEntries<8> entries;

  METALQ_INLINE explicit IQ2_S(Panel block)
      : factor(low_float16(block.quad(0)[0]) * 0.125f),
        tail(block.quad(66)),
        signs(read_words<8>(block.from(34))) {
    const auto low = read_words<8>(block.from(2));
    UNROLL for (int index = 0; index < 8; ++index) {
      entries.set_four<2>(index, low[index], tail[index / 4] >> 8 * (index % 4));
    }
    codebook.look_up(entries);
  }

  METALQ_INLINE Run run(int index) const {
    Run run{};
    set_odd_scales(run, factor, tail[2 + index / 4], index % 4);
    codebook.decode(entries, index, signs[index], run.codes);
    return run;
  }
};

}  // namespace metalq
