// What IQ1_S and IQ1_M share. Eleven bits pick a grid entry of eight values, each -1, 0 or 1, and
// one more shifts them down by an eighth instead of up. A value is that times d * (2 * s + 1).
#include "formats/half_quads.h"

// An index is four digits in base three, plus DOWN for the shift.
struct ShiftedTernary {
  enum : uint { DOWN = 81, COUNT = 2 * DOWN };

  INLINE static float at(uint index, uint i) {
    const uint digit = (i < 2 ? index % 9 : index / 9 % 9) / (i % 2 == 0 ? 1 : 3) % 3;
    return float(digit) - (index < DOWN ? 0.875f : 1.125f);
  }
};

// An entry of the Table is a halfword, whose two bytes are such indices.
template <typename Table>
struct TernaryGrid {
  using Quads = HalfQuads<ShiftedTernary, ShiftedTernary::COUNT, Table::WORDS>;
  enum : uint { WORDS = Quads::WORDS };

  INLINE static uint word(uint place) {
    return place < Table::WORDS ? Table::word(place) : Quads::word(place);
  }

  template <bool WIDE>
  INLINE static uint pair(PackedRow<WIDE> row, uint index, uint which) {
    return Quads::pair(row, index, which);
  }

  template <bool WIDE>
  INLINE static uint2 entry(PackedRow<WIDE> row, uint index, bool shifts_down) {
    const uint both = reinterpret_cast<const threadgroup ushort*>(row.codebook)[index];
    const uint shift = shifts_down ? uint(ShiftedTernary::DOWN) : 0u;
    return uint2((both & 255u) + shift, (both >> 8) + shift);
  }
};
