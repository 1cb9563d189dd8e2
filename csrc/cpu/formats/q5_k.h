// Q5_K: sixteen bytes of scales and minima, one-bit planes of fifth bits, then four-bit planes of
// low bits.
#pragma once

#include "k_family.h"

namespace metalq {

struct Q5_K : Q5_K_Block {
  static constexpr int kMinCode = 0, kMaxCode = 31;
  using Run = DecodedRun<32, true>;

  Planes<1> high;
  Planes<4> low;
  ScalesAndMinima header;

  METALQ_INLINE explicit Q5_K(Panel block, Order order = Order::kByLane)
      : high(block.from(16), order), low(block.from(48), order), header(block.quad(0)) {}

  METALQ_INLINE Run run(int index) {
    Run run = header.run(index);
    low.reach(index);
    high.reach(index);
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      run.codes[word] = high.add_to(low.bits(word), word, 16);
    }
    return run;
  }
};

}  // namespace metalq
