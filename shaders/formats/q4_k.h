// Q4_K: scales, then 128 bytes of codes. Two groups share 32 bytes, a nibble each.
#include "formats/k_scales.h"

struct Q4_K_Layout {
  using Codebook = NoCodebook;
  using Slice = SliceShape<2, 2, 4>;
  using Fields = CodeFields<4, 0, 32, true>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<144> block = block_at<144>(row, group / 8);
    const Index part = group % 8;
    const uint2 codes = two_words_at(block + (16 + 32 * (part / 2) + 8 * run));
    return with_k_scales(codes, 4 * (part % 2), block, part);
  }
};

using Q4_K = LinearCodes<Q4_K_Layout>;
