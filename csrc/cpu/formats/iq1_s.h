// IQ1_S: a float16 factor; a byte of index for every eight values; then sixteen bits for each run:
// three more for each of its indices, three of scale, and the sign of its shift.
#pragma once

#include "grid.h"

namespace metalq {

struct IQ1_S : IQ1_S_Block {
  static constexpr int kMinCode = -9, kMaxCode = 9;
  using Run = DecodedRun<32, false>;
  static inline Grid<8, 2048, Flag::kShiftsDown> codebook;

  Floats factor;
  Quad high;
  GridEntries<8> entries;

  METALQ_INLINE explicit IQ1_S(Panel block)
      : factor(first_float16(block) * 0.125f), high(block.quad(34)) {
    const auto low = read_words<8>(block.from(2));
    UNROLL for (int index = 0; index < 8; ++index)
      entries.set_four<3>(index, low[index], high[index / 2] >> 16 * (index % 2));
    codebook.look_up(entries);
  }

  METALQ_INLINE Run run(int index) const {
    Run run{};
    const Words own = high[index / 2] << 16 * (1 - index % 2);
    run.scale[0] = factor * simd::to_floats(2 * word_field(own, 28, 3) + 1);
    codebook.decode(entries, index, Words(Ints(own) >> 31), run.codes);
    return run;
  }
};

}  // namespace metalq
