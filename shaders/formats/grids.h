// What IQ2 and IQ3 share. An index picks a grid entry of eight or four magnitudes, and each has a
// sign bit. A value is that times d * (2 * s + 1) and a constant, where s is a nibble.
#include "codes.h"

// The codebook of such a format, which stores SIGN_BITS signs for a run. Its grid holds codes for
// positive values, ZERO + magnitude, whose low bits are the magnitude. Where byte masks are slow to
// make, those for every set of signs follow the grid.
template <typename Table, uint SIGN_BITS>
struct SignedGrid {
  using Grid = CodebookOf<Table>;
  enum : uint {
    ZERO = Grid::ZERO,
    SIGN_SETS = 1u << SIGN_BITS,
    WORDS = Grid::WORDS + (HAS_QUICK_MASKS ? 0 : 2 * SIGN_SETS),
  };

  // The bits of the magnitudes that are negative. Where seven signs are stored, the eighth makes
  // their count even.
  INLINE static uint2 negative_bits(uint signs) {
    const uint2 masks =
        bits_to_masks((SIGN_BITS == 7 ? signs | popcount(signs) << 7 : signs) & 255u);
    return uint2(masks.x & (ZERO - 1) * EACH_BYTE, masks.y & (ZERO - 1) * EACH_BYTE);
  }

  INLINE static uint word(uint index) {
    if (HAS_QUICK_MASKS || index < Grid::WORDS) return Grid::word(index);
    const uint2 bits = negative_bits((index - Grid::WORDS) % SIGN_SETS);
    return index - Grid::WORDS < SIGN_SETS ? bits.x : bits.y;
  }

  template <bool WIDE>
  INLINE static uint2 four_value_entries(PackedRow<WIDE> row, uint first, uint second, uint signs) {
    const threadgroup uint* masks = row.codebook + Grid::WORDS;
    const uint2 negative =
        HAS_QUICK_MASKS ? negative_bits(signs) : uint2(masks[signs], masks[SIGN_SETS + signs]);
    const uint2 positive = uint2(Grid::look_up(row, first), Grid::look_up(row, second));
    // No byte borrows from the next.
    return uint2(minus_twice(positive.x, positive.x & negative.x),
                 minus_twice(positive.y, positive.y & negative.y));
  }

  // The grid holds every entry's first word, then every second one, so lookups use all the banks.
  template <bool WIDE>
  INLINE static uint2 eight_value_entry(PackedRow<WIDE> row, uint index, uint signs) {
    return four_value_entries(row, index, Grid::ENTRIES + index, signs);
  }
};

template <uint BYTES>
INLINE float grid_scale(Block<BYTES> block, uint nibble, float unit) {
  return low_half(halfword_at(block)) * fma(float(nibble), 2.0f * unit, unit);
}
