// The 16 bytes that start Q4_K and Q5_K: halves d and dmin, and six-bit s and m for each of eight
// groups. A value is code * d * s - dmin * m.
//
// The first four groups have theirs in the low bits of the second and third words. The last four
// have nibbles in the fourth word, and the two bits that those words have to spare.
#include "codes.h"

INLINE uint six_bit_factor(uint own, uint nibbles, Index part) {
  const uint late = (nibbles & 15 * EACH_BYTE) | (own >> 2 & 48 * EACH_BYTE);
  return byte_of(whole(part / 4) == 0 ? own & 63 * EACH_BYTE : late, whole(part % 4));
}

template <uint BYTES>
INLINE RunCodes with_k_scales(uint2 codes, Index shift, Block<BYTES> block, Index part) {
  const uint4 head = load_at<uint4>(block);
  return {codes, shift, low_half(head[0]) * float(six_bit_factor(head[1], head[3], part)),
          -(low_half(head[0] >> 16) * float(six_bit_factor(head[2], head[3] >> 4, part)))};
}
