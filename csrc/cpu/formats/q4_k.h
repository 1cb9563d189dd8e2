// Q4_K: sixteen bytes of scales and minima, then four-bit planes of codes.
#pragma once

#include "k_family.h"

namespace metalq {

struct Q4_K : Q4_K_Block {
  static constexpr int kMinCode = 0, kMaxCode = 15;
  using Run = DecodedRun<32, true>;

  Planes<4> codes;
  ScalesAndMinima header;

  METALQ_INLINE explicit Q4_K(Panel block, Order order = Order::kByLane)
      : codes(block.from(16), order), header(block.quad(0)) {}

  METALQ_INLINE Run run(int index) {
    Run run = header.run(index);
    codes.reach(index);
    UNROLL for (int word = 0; word < kRunWords; ++word) { run.codes[word] = codes.bits(word); }
    return run;
  }
};

}  // namespace metalq
