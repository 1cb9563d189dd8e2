// Q3_K: 32 bytes of high bits, one a group; 64 bytes of low bit pairs as in Q2_K; a six-bit s for
// every 16 values, as eight bytes of nibbles and four of bit pairs; a half d. A value is (code - 4)
// * d * (s - 32).
#include "codes.h"

struct Q3_K_Layout {
  using Codebook = NoCodebook;
  using Slice = SliceShape<1, 4, 4>;
  using Fields = CodeFields<3, 4, 16>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<110> block = block_at<110>(row, group / 8);
    const Index part = group % 8;
    const uint2 low = two_words_at(block + (32 + 32 * (part / 4) + 8 * run));
    const uint2 codes = join_fields<2, 1>(low, 2 * (part % 4), two_words_at(block + 8 * run), part);
    const uint nibbles = byte_at(block + (96 + 2 * (part % 4) + run / 2));
    const uint pairs = byte_at(block + (104 + 2 * (part % 2) + run / 2));
    const uint factor = bit_field(nibbles, 4 * (part / 4), 4) | bit_field(pairs, 2 * (part / 2), 2)
                                                                    << 4;
    return {codes, {}, low_half(halfword_at(block + 108)) * (float(factor) - 32.0f), 0.0f};
  }
};

using Q3_K = LinearCodes<Q3_K_Layout>;
