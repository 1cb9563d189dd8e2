// Q2_K: a byte for every 16 values, with nibbles s and m; 64 bytes of codes; halves d and dmin.
// Four groups share 32 bytes, two bits each. A value is code * d * s - dmin * m.
#include "codes.h"

struct Q2_K_Layout {
  using Codebook = NoCodebook;
  using Slice = SliceShape<2, 2, 4>;
  using Fields = CodeFields<2, 0, 16, true>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<84> block = block_at<84>(row, group / 8);
    const Index part = group % 8;
    const uint nibbles = word_at(block + 4 * (part / 2)) >> whole(16 * (part % 2) + 8 * (run / 2));
    const uint factors = word_at(block + 80);
    return {two_words_at(block + (16 + 32 * (part / 4) + 8 * run)), 2 * (part % 4),
            low_half(factors) * float(bit_field(nibbles, 0, 4)),
            -(low_half(factors >> 16) * float(bit_field(nibbles, 4, 4)))};
  }
};

using Q2_K = LinearCodes<Q2_K_Layout>;
