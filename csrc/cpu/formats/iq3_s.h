// IQ3_S: a float16 factor; the low bytes of 64 indices; their ninth bits; a sign bit for each
// value; then a scale nibble for each run.
#pragma once

#include "grid.h"

namespace metalq {

struct IQ3_S : IQ3_S_Block {
  static constexpr int kMinCode = -15, kMaxCode = 15;
  using Run = DecodedRun<32, false>;
  static inline Grid<4, 512> codebook;

  Floats factor;
  Words scales;
  std::array<Words, 8> signs;
  GridEntries<4> entries;

  METALQ_INLINE explicit IQ3_S(Panel block)
      : factor(low_float16(block.quad(0)[0])),
        scales(block.quad(94)[3]),
        signs(read_words<8>(block.from(74))) {
    const auto low = read_words<16>(block.from(2));
    const Quad high = block.quad(66);
    UNROLL for (int word = 0; word < 16; ++word) {
      entries.set_four<1>(word, low[word], high[word / 8] >> 4 * (word % 8));
    }
    codebook.look_up(entries);
  }

  METALQ_INLINE Run run(int index) const {
    Run run{};
    run.scale[0] = odd_scale(factor, scales, index);
    codebook.decode(entries, index, signs[index], run.codes);
    return run;
  }
};

}  // namespace metalq
