// Levels for formats of under two bits, where taking a code apart would cost more than reading it.
#include "codes.h"

// A codebook in which `Values::at(index, i)` gives four halves for each index below COUNT. They
// follow FIRST other words. Every first pair comes before every second, so lookups use all the
// banks.
template <typename Values, uint COUNT, uint FIRST = 0>
struct HalfQuads {
  enum : uint { WORDS = FIRST + 2 * COUNT };

  INLINE static uint word(uint place) {
    const uint i = place < FIRST + COUNT ? 0 : 2;
    const uint index = place - FIRST - i / 2 * COUNT;
    return round_pair<half>(Values::at(index, i), Values::at(index, i + 1));
  }

  template <bool WIDE>
  INLINE static uint pair(PackedRow<WIDE> row, uint index, uint which) {
    return row.codebook[FIRST + which * COUNT + index];
  }
};

// For LevelCodes: each of a run's two words is an index into such a codebook.
template <uint SCALE_VALUES>
struct ByQuad {
  enum : uint { SCALE_RUNS = SCALE_VALUES / RUN_VALUES };

  template <typename Codebook, bool WIDE>
  INLINE static float level(PackedRow<WIDE> row, RunCodes codes, uint i) {
    const uint index = i < 4 ? codes.words.x : codes.words.y;
    const half2 pair = as_type<half2>(Codebook::pair(row, index, i / 2 % 2));
    return float(i % 2 == 0 ? pair.x : pair.y);
  }
};
