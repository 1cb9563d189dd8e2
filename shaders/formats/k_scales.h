// The 16 bytes that start Q4_K and Q5_K: halves d and dmin, and six-bit s and m for each of eight
// groups. A value is code * d * s - dmin * m.
//
// The first four groups have theirs in the low bits of the second and third words. The last four
// have nibbles in the fourth word, and the two bits that those words have to spare.
#include "codes.h"

INLINE uint six_bit_factor(uint own, uint nibbles, uint first_nibble, Index part) {
  const bool is_early = whole(part / 4) == 0;
  // A lane keeps its start from turn to turn, and its steps share these bytes.
  const uint start = 8 * (part.start % 4);
  const uint low = (is_early ? own : nibbles) >> (start + (is_early ? 0 : first_nibble));
  const uint high = own >> (start + (is_early ? 0 : 2));
  return byte_of((low & 15 * EACH_BYTE) | (high & 48 * EACH_BYTE), part.step % 4);
}

template <uint BYTES>
INLINE RunCodes with_k_scales(uint2 codes, Index shift, Block<BYTES> block, Index part) {
  const uint4 head = load_at<uint4>(block);
  return {codes, shift, low_half(head[0]) * float(six_bit_factor(head[1], head[3], 0, part)),
          -(low_half(head[0] >> 16) * float(six_bit_factor(head[2], head[3], 4, part)))};
}
