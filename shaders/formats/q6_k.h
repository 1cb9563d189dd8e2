// Q6_K: 128 bytes of low nibbles, shared by groups two apart; 64 bytes of high bit pairs, shared by
// four groups; a signed byte s for every 16 values; a half d. A value is (code - 32) * d * s.
#include "codes.h"

struct Q6_K_Layout {
  using Codebook = NoCodebook;
  using Slice = SliceShape<1, 4, 4>;
  using Fields = CodeFields<6, 32, 16>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<210> block = block_at<210>(row, group / 8);
    const Index part = group % 8;
    const uint2 low =
        straddling_words_at<true>(block + (64 * (part / 4) + 32 * (part % 2) + 8 * run));
    const uint2 high = straddling_words_at<true>(block + (128 + 32 * (part / 4) + 8 * run));
    const uint2 codes = join_fields<4, 2>(low, 4 * (part % 4 / 2), high, 2 * (part % 4));
    const float factor =
        centred_code(byte_at(block + (192 + 2 * part + run / 2)) ^ 128u, 255, 0, 128.0f);
    return {codes, {}, low_half(halfword_at(block + 208)) * factor, 0.0f};
  }
};

using Q6_K = LinearCodes<Q6_K_Layout>;
