// Q6_K: 128 bytes of low nibbles; two-bit planes of high bits; a signed scale for every sixteen
// values; then their float16 factor. Codes are stored plus 32.
#pragma once

#include "k_family.h"

namespace metalq {

struct Q6_K {
  static constexpr int kBlockValues = 256, kBlockBytes = 210;
  static constexpr int kMinCode = -32, kMaxCode = 31;
  using Run = DecodedRun<16, false>;

  Panel block;
  Floats factor;
  Quad scales;

  METALQ_INLINE explicit Q6_K(Panel block)
      : block(block), factor(last_float16(block, kBlockBytes)), scales(block.quad(192)) {}

  METALQ_INLINE Run run(int index) const {
    Run run{};
    set_signed_scales(run, factor, scales, index);
    // Of four runs, the first two take the low nibbles of 64 bytes, and the others the high.
    const RunBytes low = plane<4>(block.from(64 * (index / 4) + 32 * (index % 2)), index / 2 % 2);
    const RunBytes high = plane<2>(block.from(128), index, 4);
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      run.codes[word] = (low[word] | high[word]) - 32;
    }
    return run;
  }
};

}  // namespace metalq
