// What IQ2 and IQ3 share. An index picks a grid entry of eight or four magnitudes, and each has a
// sign bit. A value is that times d * (2 * s + 1) and a constant, where s is a nibble.
#include "codes.h"

// Where seven signs are stored, the eighth makes the count of negative values even.
INLINE uint with_parity(uint seven_signs) {
  return seven_signs | popcount(seven_signs) << 7;
}

// The table holds codes for positive values, ZERO + magnitude, whose low bits are the magnitude.
// No byte borrows from the next.
template <typename Codebook>
INLINE uint signed_codes(uint positive, uint negative_bytes) {
  return minus_twice(positive, positive & negative_bytes & (Codebook::ZERO - 1) * EACH_BYTE);
}

template <typename Codebook, bool WIDE>
INLINE uint2 four_value_entries(PackedRow<WIDE> row, uint first, uint second, uint signs) {
  const uint2 negative = bits_to_masks(signs & 255u);
  return uint2(signed_codes<Codebook>(Codebook::look_up(row, first), negative.x),
               signed_codes<Codebook>(Codebook::look_up(row, second), negative.y));
}

// The table holds every entry's first word, then every second one, so lookups use all the banks.
template <typename Codebook, bool WIDE>
INLINE uint2 eight_value_entry(PackedRow<WIDE> row, uint index, uint signs) {
  return four_value_entries<Codebook>(row, index, Codebook::ENTRIES + index, signs);
}

template <uint BYTES>
INLINE float grid_scale(Block<BYTES> block, uint nibble, float unit) {
  return low_half(halfword_at(block)) * fma(float(nibble), 2.0f * unit, unit);
}
