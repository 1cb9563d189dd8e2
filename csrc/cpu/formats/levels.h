// A codebook of sixteen levels, one of which each nibble chooses.
#pragma once

#include "../decoder.h"

namespace metalq {

class Levels {
 public:
  bool set(const int8_t* values, int64_t count) {
    if (count != sizeof(levels_)) return false;
    std::copy_n(values, count, levels_);
    return true;
  }

  METALQ_INLINE void decode(const Quad& nibbles, Bytes (&codes)[kRunWords]) const {
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      codes[word] = simd::lookup(levels_, split_nibbles(nibbles, word));
    }
  }

 private:
  int8_t levels_[16];
};

}  // namespace metalq
