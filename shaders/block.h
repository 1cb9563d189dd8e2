// Reading a block with the widest loads that its size allows. Rows are aligned to the largest power
// of two, up to 16, that divides that size. Offsets are in bytes, and aligned to the load.
#include "decoder.h"
#include "index.h"
#include "target/loads.h"

// The offset stays apart from the row, so that it is worked out once for all rows, in 32 bits.
template <uint BYTES>
struct Block {
  const device uchar* row;
  Index offset;
};

template <uint BYTES, bool WIDE>
INLINE Block<BYTES> block_at(PackedRow<WIDE> row, Index index) {
  return {row.bytes, {index.start * BYTES, index.step * BYTES}};
}

template <uint BYTES>
INLINE Block<BYTES> operator+(Block<BYTES> block, uint offset) {
  return {block.row, offset + block.offset};
}

template <uint BYTES>
INLINE Block<BYTES> operator+(Block<BYTES> block, Index offset) {
  return {block.row, offset + block.offset};
}

template <uint BYTES>
INLINE const device uchar* address_of(Block<BYTES> place) {
  return place.row + place.offset.start + place.offset.step;
}

template <typename T, uint BYTES>
INLINE T load_at(Block<BYTES> place) {
  return *reinterpret_cast<const device T*>(address_of(place));
}

template <uint BYTES>
INLINE uint byte_at(Block<BYTES> place) {
  return uint(load_at<uchar>(place));
}

template <uint BYTES>
INLINE uint halfword_at(Block<BYTES> place) {
  return uint(load_at<ushort>(place));
}

template <uint BYTES>
INLINE uint word_at(Block<BYTES> place) {
  if (BYTES % 4 == 0) return load_at<uint>(place);
  return halfword_at(place) | halfword_at(place + 2) << 16;
}

template <uint BYTES>
INLINE uint2 two_words_at(Block<BYTES> place) {
  if (BYTES % 8 == 0) return load_at<uint2>(place);
  if (BYTES % 2 == 1) return unaligned_words(address_of(place));
  return uint2(word_at(place), word_at(place + 4));
}

// The same, for a block of halfwords whose mat-vec is limited by its count of loads. IS_INNER
// promises that the block goes on for a word after them.
template <bool IS_INNER, uint BYTES>
INLINE uint2 straddling_words_at(Block<BYTES> place) {
  static_assert(BYTES % 4 == 2, "other blocks have better loads");
  const uint step = place.offset.step;
  return even_words<IS_INNER>(place.row + (place.offset.start + step % 4), step / 4);
}

// The float that follows a row's blocks.
template <uint VALUES, uint BYTES, bool WIDE>
INLINE float tail_scale(PackedRow<WIDE> row) {
  const device uchar* start = row.original ? row.original : row.bytes;
  return *reinterpret_cast<const device float*>(start + row.width / VALUES * BYTES);
}

INLINE uint bit_field(uint bits, uint first, uint count) {
  return bits >> first & ((1u << count) - 1);
}

INLINE uint bit_field(uint bits, Index first, uint count) {
  return bit_field(bits, whole(first), count);
}

// The half in the low 16 bits.
INLINE float low_half(uint bits) {
  return float(as_type<half>(ushort(bits)));
}

constant constexpr uint EACH_BYTE = 0x01010101u;

// Bit i of a nibble goes to bit `to` of byte i. No two of the four shifted copies overlap.
INLINE uint spread_nibble(uint nibble, uint to) {
  return nibble * (0x00204081u << to) & EACH_BYTE << to;
}

// Each byte's BITS bits from `shift`, moved to bit TO. A slice's runs share the shift by its start.
template <uint BITS, uint TO>
INLINE uint byte_fields(uint word, Index shift) {
  const uint own = word >> shift.start;
  return (shift.step < TO ? own << (TO - shift.step) : own >> (shift.step - TO)) &
         (((1u << BITS) - 1) << TO) * EACH_BYTE;
}

// Codes of two parts: each byte's LOW_BITS bits from `low_shift` in `low`, and above them its
// HIGH_BITS bits from `high_shift` in `high`.
template <uint LOW_BITS, uint HIGH_BITS>
INLINE uint2 join_fields(uint2 low, Index low_shift, uint2 high, Index high_shift) {
  return uint2(byte_fields<LOW_BITS, 0>(low.x, low_shift) |
                   byte_fields<HIGH_BITS, LOW_BITS>(high.x, high_shift),
               byte_fields<LOW_BITS, 0>(low.y, low_shift) |
                   byte_fields<HIGH_BITS, LOW_BITS>(high.y, high_shift));
}
