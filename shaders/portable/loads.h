// Loads that a target may do in its own way, in plain Metal.
#include "common.h"

// Eight bytes from any address.
inline uint2 unaligned_words(const device uchar* bytes) {
  uint words[2] = {0, 0};
  UNROLL for (uint i = 0; i < 8; ++i) { words[i / 4] |= uint(bytes[i]) << 8 * (i % 4); }
  return uint2(words[0], words[1]);
}
