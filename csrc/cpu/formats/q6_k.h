// Q6_K: 128 bytes of low nibbles; two-bit planes of high bits; a signed scale for every sixteen
// values; then their float16 factor. Codes are stored plus 32.
#pragma once

#include "k_family.h"

namespace metalq {

struct Q6_K : Q6_K_Block {
  static constexpr int kMinCode = -32, kMaxCode = 31;
  using Run = DecodedRun<16, false>;

  Planes<4> low[2];  // of the even runs and of the odd, which take turns every 32 bytes
  Planes<2> high;
  Floats factor;
  Quad scales;

  METALQ_INLINE explicit Q6_K(Panel block)
      : low{Planes<4>(block, Order::kByLane, 64), Planes<4>(block.from(32), Order::kByLane, 64)},
        high(block.from(128)),
        factor(last_float16(block, kBlockBytes)),
        scales(block.quad(192)) {}

  METALQ_INLINE Run run(int index) {
    Run run{};
    set_signed_scales(run, factor, scales, index);
    low[index % 2].reach(index / 2);
    high.reach(index);
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      run.codes[word] = (low[index % 2].bits(word) | high.bits(word, 4)) - 32;
    }
    return run;
  }
};

}  // namespace metalq
