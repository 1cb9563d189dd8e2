// Q4_0: a float16 scale, then sixteen bytes. Their low nibbles are values 0 to 15 and their high
// nibbles values 16 to 31, each stored plus eight.
#pragma once

#include "../decoder.h"

namespace metalq {

struct Q4_0 : Q4_0_Block {
  static constexpr int kMinCode = -8, kMaxCode = 7;
  using Run = DecodedRun<32, false>;

  Panel block;
  Order order;

  METALQ_INLINE explicit Q4_0(Panel block, Order order = Order::kByLane)
      : block(block), order(order) {}

  METALQ_INLINE Run run(int) const {
    Run run{};
    run.scale[0] = first_float16(block);
    const Quad nibbles = block.quad(2, order);
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      run.codes[word] = split_nibbles(nibbles, word) - 8;
    }
    return run;
  }
};

}  // namespace metalq
