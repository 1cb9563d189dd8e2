// What the IQ1, IQ2 and IQ3 formats share. A block has eight runs. An index into a grid gives four
// or eight values, a flag changes each, and scales are odd multiples of a factor.
#pragma once

#include "../decoder.h"

namespace metalq {

template <int kWords>
METALQ_INLINE std::array<Words, kWords> read_words(Panel panel) {
  std::array<Words, kWords> words;
  UNROLL for (int first = 0; first < kWords; first += 4) {
    const Quad quad = panel.quad(4 * first);
    UNROLL for (int i = 0; i < 4; ++i)
      words[first + i] = quad[i];
  }
  return words;
}

METALQ_INLINE Floats odd_scale(Floats factor, Words nibbles, int nibble) {
  return factor * simd::to_floats(2 * word_field(nibbles, 4 * nibble, 4) + 1);
}

// For a run with two scales, which are the nibbles of this byte.
METALQ_INLINE void set_odd_scales(DecodedRun<16, false>& run,
                                  Floats factor,
                                  Words nibbles,
                                  int byte) {
  run.scale[0] = odd_scale(factor, nibbles, 2 * byte);
  run.scale[1] = odd_scale(factor, nibbles, 2 * byte + 1);
}

// Completes seven sign bits in each byte with the eighth, which makes their number even.
METALQ_INLINE Words with_parity(Words sevens) {
  Words parity = sevens ^ sevens << 4;
  parity ^= parity << 2;
  parity ^= parity << 1;
  return sevens | (parity & 0x80808080);
}

// A run's 32 signs, from four groups of seven in the low 28 bits.
METALQ_INLINE Words signs_of_sevens(Words bits) {
  const Words halves = (bits & 0x3FFF) | (bits << 2 & 0x3FFF0000);
  return with_parity((halves & 0x007F007F) | (halves << 1 & 0x7F007F00));
}

// Sixteen bits for every kValues values of a block: first their index, then their entry. They come
// in fours, of which the even two share one word and the odd two the next.
template <int kValues>
struct GridEntries {
  static constexpr int kWords = 256 / kValues / 2;

  Words pairs[kWords];

  METALQ_INLINE void set_pairs(int four, Words even, Words odd) {
    pairs[2 * four] = even;
    pairs[2 * four + 1] = odd;
  }

  // From a byte for each index, and kHighBits more for each in the lowest bits of `high`.
  template <int kHighBits = 0>
  METALQ_INLINE void set_four(int four, Words low, Words high = Words{}) {
    constexpr uint32_t kLow = 0x00FF00FF, kHigh = ((1u << kHighBits) - 1) * 0x01000100;
    high &= (1u << 4 * kHighBits) - 1;
    high |= high << (16 - 2 * kHighBits);
    set_pairs(four, (low & kLow) | (high << 8 & kHigh),
              (low >> 8 & kLow) | (high << (8 - kHighBits) & kHigh));
  }

  // The nibbles of entry `index`, in the low halves of four bytes: nibbles 0, 2, 1 and 3.
  METALQ_INLINE Words nibbles(int index) const {
    const Words pair = pairs[index / 4 * 2 + index % 2];
    if (index % 4 < 2) return (pair & 0xFFFF) | (pair << 12 & 0xFFFF0000);
    return pair >> 16 | (pair >> 4 & 0xFFFF0000);
  }
};

// A flag gives a magnitude its sign, or shifts -1, 0 or 1 down by an eighth instead of up. The
// codes of such a grid count eighths.
enum class Flag { kNegates, kShiftsDown };

// A grid uses few values, so an entry is kept as their ranks, in sixteen bits. That makes the table
// small enough for AVX-512's permutes, and one byte shuffle turns rank and flag into a code.
template <int kValues, int kEntries, Flag kFlag = Flag::kNegates>
class Grid {
 public:
  bool set(const int8_t* values, int64_t count) {
    if (count != kEntries * kValues) return false;
    std::fill_n(entries_, kEntries, 0);
    int ranks = 0;  // in the order of first appearance
    for (int i = 0; i < count; ++i) {
      constexpr bool kNegates = kFlag == Flag::kNegates;
      // A code of zero could not carry its sign.
      if (kNegates ? values[i] <= 0 : values[i] < -1 || values[i] > 1) return false;
      const int8_t code = kNegates ? values[i] : 8 * values[i] + 1;
      int rank = 0;
      while (rank < ranks && levels_[rank] != code) ++rank;
      if (rank == 1 << kRankBits) return false;
      ranks = std::max(ranks, rank + 1);
      levels_[rank] = code;
      levels_[rank + kFlagged] = kNegates ? -code : code - 2;
      const int word = i % kValues / 4, byte = i % 4, nibble = byte % 2 * 2 + byte / 2;
      entries_[i / kValues] |= rank << (4 * nibble + kRankBits * word);
    }
    return true;
  }

  METALQ_INLINE void look_up(GridEntries<kValues>& entries) const {
    simd::look_up_pairs<kEntries>(entries_, entries.pairs, entries.kWords);
  }

  // The codes of run `index`. Bit i of `flags` is value i's.
  METALQ_INLINE void decode(const GridEntries<kValues>& entries,
                            int index,
                            Words flags,
                            Bytes (&codes)[kRunWords]) const {
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      const Words nibbles = entries.nibbles((index * kRunWords + word) / kEntryWords);
      const Bytes ranks = bit_field(nibbles, kRankBits * (word % kEntryWords), kRankBits);
      codes[word] = simd::lookup(levels_, add_by_nibble(ranks, kFlagged, flags, word));
    }
  }

 private:
  static constexpr int kEntryWords = kValues / 4;
  static constexpr int kRankBits = kValues == 4 ? 3 : 2;
  static constexpr int kFlagged = 8;

  alignas(64) uint16_t entries_[kEntries];
  int8_t levels_[2 * kFlagged];
};

}  // namespace metalq
