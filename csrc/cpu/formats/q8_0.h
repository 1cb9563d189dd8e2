// Q8_0: a float16 scale, then 32 signed bytes.
#pragma once

#include "../decoder.h"

namespace metalq {

struct Q8_0 : Q8_0_Block {
  static constexpr int kMinCode = -128, kMaxCode = 127;
  using Run = DecodedRun<32, false>;

  Panel block;
  Order order;

  METALQ_INLINE explicit Q8_0(Panel block, Order order = Order::kByLane)
      : block(block), order(order) {}

  METALQ_INLINE Run run(int) const {
    Run run{};
    run.scale[0] = first_float16(block);
    const Quad front = block.quad(2, order), back = block.quad(18, order);
    UNROLL for (int word = 0; word < 4; ++word) {
      run.codes[word] = Bytes(front[word]);
      run.codes[word + 4] = Bytes(back[word]);
    }
    return run;
  }
};

}  // namespace metalq
