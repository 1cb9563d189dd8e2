// Q5_K: scales, 32 bytes of fifth bits, one a group, then nibbles as in Q4_K.
#include "formats/k_scales.h"

struct Q5_K_Layout {
  using Codebook = NoCodebook;
  using Slice = SliceShape<2, 2, 4>;
  using Fields = CodeFields<5, 0, 32, true>;

  template <bool WIDE>
  INLINE static RunCodes read(PackedRow<WIDE> row, Index group, Index run) {
    const Block<176> block = block_at<176>(row, group / 8);
    const Index part = group % 8;
    const uint2 low = two_words_at(block + (48 + 32 * (part / 2) + 8 * run));
    const uint2 high = two_words_at(block + (16 + 8 * run));
    // Shifts that the runs share make NVIDIA's compiler hoist every load, which is a tenth slower.
    const Index low_shift = {4 * whole(part % 2), 0}, high_shift = {whole(part), 0};
    return with_k_scales(join_fields<4, 1>(low, low_shift, high, high_shift), {}, block, part);
  }
};

using Q5_K = LinearCodes<Q5_K_Layout>;
