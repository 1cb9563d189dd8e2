// Loads that a target may do in its own way, in plain Metal.
#include "common.h"

// Eight bytes from any address.
INLINE uint2 unaligned_words(const device uchar* bytes) {
  uint words[2] = {0, 0};
  UNROLL for (uint i = 0; i < 8; ++i) { words[i / 4] |= uint(bytes[i]) << 8 * (i % 4); }
  return uint2(words[0], words[1]);
}

// Eight bytes from `skip` words after an even address. With IS_INNER, the next four may be read.
template <bool IS_INNER>
INLINE uint2 even_words(const device uchar* bytes, uint skip) {
  const device ushort* parts = reinterpret_cast<const device ushort*>(bytes) + 2 * skip;
  return uint2(uint(parts[0]) | uint(parts[1]) << 16, uint(parts[2]) | uint(parts[3]) << 16);
}
