// IQ3_XXS: a float16 factor, 64 indices, then a word for each run: 28 sign bits below a scale
// nibble.
#pragma once

#include "grid.h"

namespace metalq {

struct IQ3_XXS : IQ3_XXS_Block {
  static constexpr int kMinCode = -62, kMaxCode = 62;
  using Run = DecodedRun<32, false>;
  static inline Grid<4, 256> codebook;

  Floats factor;
  std::array<Words, 8> signs_and_scales;
  GridEntries<4> entries;

  METALQ_INLINE explicit IQ3_XXS(Panel block)
      : factor(low_float16(block.quad(0)[0]) * 0.25f),
        signs_and_scales(read_words<8>(block.from(66))) {
    const auto indices = read_words<16>(block.from(2));
    UNROLL for (int word = 0; word < 16; ++word)
      entries.set_four(word, indices[word]);
    codebook.look_up(entries);
  }

  METALQ_INLINE Run run(int index) const {
    Run run{};
    run.scale[0] = odd_scale(factor, signs_and_scales[index], 7);
    codebook.decode(entries, index, signs_of_sevens(signs_and_scales[index]), run.codes);
    return run;
  }
};

}  // namespace metalq
