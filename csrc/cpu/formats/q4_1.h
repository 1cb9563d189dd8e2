// Q4_1: a float16 scale and offset, then sixteen bytes of nibbles in Q4_0's order.
#pragma once

#include "../decoder.h"

namespace metalq {

struct Q4_1 : Q4_1_Block {
  static constexpr int kMinCode = 0, kMaxCode = 15;
  using Run = DecodedRun<32, true>;

  Panel block;
  Order order;

  METALQ_INLINE explicit Q4_1(Panel block, Order order = Order::kByLane)
      : block(block), order(order) {}

  METALQ_INLINE Run run(int) const {
    Run run{};
    const Words factors = block.quad(0)[0];
    run.scale[0] = low_float16(factors);
    run.offset[0] = low_float16(factors >> 16);
    const Quad nibbles = block.quad(4, order);
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      run.codes[word] = split_nibbles(nibbles, word);
    }
    return run;
  }
};

}  // namespace metalq
