// IQ1_M: for every eight values a byte of index; then a nibble, of three more bits and the sign of
// their shift; then four halfwords, each of four three-bit scales below a nibble of the factor.
#pragma once

#include "grid.h"

namespace metalq {

struct IQ1_M : IQ1_M_Block {
  static constexpr int kMinCode = -9, kMaxCode = 9;
  using Run = DecodedRun<16, false>;
  static inline Grid<8, 2048, Flag::kShiftsDown> codebook;

  Quad tail;  // the scales are words 2 and 3
  Floats factor;
  Words flags[8];
  GridEntries<8> entries;

  METALQ_INLINE explicit IQ1_M(Panel block) : tail(block.quad(40)) {
    const Words tops = (tail[2] >> 12 & 0x000F000F) | (tail[3] >> 4 & 0x0F000F00);
    factor = low_float16(tops | tops >> 12) * 0.125f;
    const auto words = read_words<12>(block);
    UNROLL for (int index = 0; index < 8; ++index) {
      const Words low = words[index], own = words[8 + index / 2] >> 16 * (index % 2);
      // Each half has the nibbles of two indices.
      const Words high = (own & 0xFF) | (own << 8 & 0x00FF0000);
      entries.set_pairs(index, (low & 0x00FF00FF) | (high << 8 & 0x07000700),
                        (low >> 8 & 0x00FF00FF) | (high << 4 & 0x07000700));
      const Words signs = (high >> 3 & 0x00010001) | (high << 1 & 0x01000100);
      flags[index] = (signs << 8) - signs;
    }
    codebook.look_up(entries);
  }

  METALQ_INLINE Run run(int index) const {
    Run run{};
    UNROLL for (int group = 0; group < 2; ++group) {
      const int first = 16 * (index / 2 % 2) + 6 * (index % 2) + 3 * group;
      run.scale[group] =
          factor * simd::to_floats(2 * word_field(tail[2 + index / 4], first, 3) + 1);
    }
    codebook.decode(entries, index, flags[index], run.codes);
    return run;
  }
};

}  // namespace metalq
