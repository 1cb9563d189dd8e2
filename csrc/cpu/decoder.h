// What a quantised format tells the kernels. A decoder is a struct with
//
//   kBlockValues, kBlockBytes    GGML's block; it holds a whole number of runs of 32 values
//   kMinCode, kMaxCode           the range of its small integers, within that of int8
//   Run                          a DecodedRun
//   Decoder(Panel block)         reads what the runs of a block share, such as packed scales
//   Run run(int index) const     the index-th run of the block
//
// It decodes one block of every row in a panel at once, and reads only inside the block. Loops
// over a block's runs are unrolled, so `index` is a constant to the compiler.
#pragma once

#include "panel.h"

namespace metalq {

constexpr int kRunValues = 32;
constexpr int kRunWords = kRunValues / 4;

// A value is scale * code, or scale * code + offset. A group of 16 or 32 values shares both.
template <int kValuesPerScale, bool kWithOffset>
struct DecodedRun {
  static_assert(kValuesPerScale == 16 || kValuesPerScale == 32);
  static constexpr int kGroupValues = kValuesPerScale;
  static constexpr int kGroups = kRunValues / kGroupValues;
  static constexpr bool kHasOffset = kWithOffset;

  Bytes codes[kRunWords];  // in two's complement; value i is byte i % 4 of codes[i / 4]
  Floats scale[kGroups];
  Floats offset[kGroups];  // read only if kHasOffset
};

// Bits `first` to `first + count - 1` of every byte.
METALQ_INLINE Bytes bit_field(Words words, int first, int count) {
  const uint8_t mask = (1 << count) - 1;
  return Bytes(words >> first) & mask;
}

// The float16 in the low half of each word.
METALQ_INLINE Floats low_float16(Words words) {
  return simd::from_float16(simd::low_halves(words));
}

}  // namespace metalq
