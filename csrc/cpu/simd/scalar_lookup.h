// Look-ups in a table that is too large for the instruction set's shuffles.
#pragma once

#include "vectors.h"

namespace metalq::simd {

// Many vectors at once, so that these narrow stores have landed before a wide load wants them.
template <int kEntries>
METALQ_OUTLINE void look_up_pairs(const uint16_t* __restrict table, Words* pairs, int count) {
  auto* word = reinterpret_cast<uint8_t*>(pairs);
  for (int vector = 0; vector < count; ++vector) {
    UNROLL for (int lane = 0; lane < kLanes; ++lane, word += 4) {
      const uint32_t low = table[load<uint16_t>(word)], high = table[load<uint16_t>(word + 2)];
      store(word, low | high << 16);
    }
  }
}

}  // namespace metalq::simd
