// IQ2_XXS: a float16 factor, then two words for each run: four indices, and 28 sign bits below a
// scale nibble.
#pragma once

#include "grid.h"

namespace metalq {

struct IQ2_XXS : IQ2_XXS_Block {
  static constexpr int kMinCode = -43, kMaxCode = 43;
  using Run = DecodedRun<32, false>;
  static inline Grid<8, 256> codebook;

  Floats factor;
  std::array<Words, 16> words;
  GridEntries<8> entries;

  METALQ_INLINE explicit IQ2_XXS(Panel block)
      : factor(low_float16(block.quad(0)[0]) * 0.125f), words(read_words<16>(block.from(2))) {
    UNROLL for (int index = 0; index < 8; ++index)
      entries.set_four(index, words[2 * index]);
    codebook.look_up(entries);
  }

  METALQ_INLINE Run run(int index) const {
    Run run{};
    run.scale[0] = odd_scale(factor, words[2 * index + 1], 7);
    codebook.decode(entries, index, signs_of_sevens(words[2 * index + 1]), run.codes);
    return run;
  }
};

}  // namespace metalq
