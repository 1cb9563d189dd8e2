// IQ2_XS: a float16 factor; sixteen bits for every eight values, a nine-bit index below seven sign
// bits; then a scale nibble for every sixteen values.
#pragma once

#include "grid.h"

namespace metalq {

struct IQ2_XS : IQ2_XS_Block {
  static constexpr int kMinCode = -43, kMaxCode = 43;
  using Run = DecodedRun<16, false>;
  static inline Grid<8, 512> codebook;

  Floats factor;
  Quad tail;  // the scales are words 2 and 3
  Words signs[8];
  GridEntries<8> entries;

  METALQ_INLINE explicit IQ2_XS(Panel block)
      : factor(low_float16(block.quad(0)[0]) * 0.125f), tail(block.quad(58)) {
    const auto words = read_words<16>(block.from(2));
    UNROLL for (int index = 0; index < 8; ++index) {
      const Words front = words[2 * index], back = words[2 * index + 1];
      const Words even = (front & 0xFFFF) | back << 16, odd = front >> 16 | (back & 0xFFFF0000);
      entries.set_pairs(index, even & 0x01FF01FF, odd & 0x01FF01FF);
      signs[index] = (even >> 9 & 0x007F007F) | (odd >> 1 & 0x7F007F00);
    }
    codebook.look_up(entries);
  }

  METALQ_INLINE Run run(int index) const {
    Run run{};
    set_odd_scales(run, factor, tail[2 + index / 4], index % 4);
    codebook.decode(entries, index, with_parity(signs[index]), run.codes);
    return run;
  }
};

}  // namespace metalq
