// IQ4_XS: a float16 factor; the high pairs, then the low nibbles, of eight scales that are stored
// plus 32; then sixteen bytes for each run, as in IQ4_NL and with its levels.
#pragma once

#include "iq4_nl.h"

namespace metalq {

struct IQ4_XS : IQ4_XS_Block {
  static constexpr int kMinCode = IQ4_NL::kMinCode, kMaxCode = IQ4_NL::kMaxCode;
  using Run = DecodedRun<32, false>;

  Panel block;
  Quad head;
  Floats factor;

  METALQ_INLINE explicit IQ4_XS(Panel block)
      : block(block), head(block.quad(0)), factor(low_float16(head[0])) {}

  METALQ_INLINE Run run(int index) const {
    Run run{};
    const Ints low = word_field(head[1], 4 * index, 4),
               high = word_field(head[0], 16 + 2 * index, 2);
    run.scale[0] = factor * simd::to_floats((low | high << 4) - 32);
    IQ4_NL::codebook.decode(block.quad(8 + 16 * index), run.codes);
    return run;
  }
};

}  // namespace metalq
