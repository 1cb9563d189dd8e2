// The codes of Q5_0 and Q5_1: a word of fifth bits, then nibbles as in Q4_0.
#include "codes.h"

template <uint BYTES>
INLINE uint2 five_bit_codes(Block<BYTES> block, uint offset, Index run) {
  const uint2 nibbles = two_words_at(block + (offset + 4 + 8 * (run % 2)));
  const uint fifths = word_at(block + offset) >> whole(8 * run);
  const uint shift = whole(4 * (run / 2));
  return uint2((nibbles.x >> shift & 15 * EACH_BYTE) | spread_nibble(bit_field(fifths, 0, 4), 4),
               (nibbles.y >> shift & 15 * EACH_BYTE) | spread_nibble(bit_field(fifths, 4, 4), 4));
}
