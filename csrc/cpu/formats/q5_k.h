// Q5_K: sixteen bytes of scales and minima, one-bit planes of fifth bits, then four-bit planes of
// low bits.
#pragma once

#include "k_family.h"

namespace metalq {

struct Q5_K {
  static constexpr int kBlockValues = 256, kBlockBytes = 176;
  static constexpr int kMinCode = 0, kMaxCode = 31;
  using Run = DecodedRun<32, true>;

  Panel block;
  ScalesAndMinima header;

  METALQ_INLINE explicit Q5_K(Panel block) : block(block), header(block.quad(0)) {}

  METALQ_INLINE Run run(int index) const {
    Run run = header.run(index);
    const RunBytes low = plane<4>(block.from(48), index), high = run_bytes(block.from(16));
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      run.codes[word] = add_by_bit(low[word], 16, Words(high[word]), index);
    }
    return run;
  }
};

}  // namespace metalq
