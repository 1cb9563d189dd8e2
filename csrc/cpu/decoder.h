// What a quantised format tells the kernels. A decoder is the struct NAME in formats/name.h. It
// derives from NAME_Block, which the build writes from the format's row in _formats/table.py. That
// gives kBlockValues and kBlockBytes: GGML's block, of one to eight runs of 32 values. It adds
//
//   kMinCode, kMaxCode           the range of its small integers, within that of int8
//   Run                          a DecodedRun
//   Decoder(Panel block)         reads what the runs of a block share, such as packed scales
//   Decoder(Panel block, Order)  optional: leaves the codes in that order, which is quicker for one
//                                token. It needs one scale a run, and codes made byte by byte.
//   Run run(int index)           the index-th run of the block; they are asked for in order
//   codebook                     if it has one: a static Levels or Grid (formats/levels.h, grid.h)
//
// It decodes one block of every row in a panel at once, and reads only inside the block. Loops
// over a block's runs are unrolled, so `index` is a constant to the compiler.
//
// Where kTailBytes follow a row's blocks, they start with a float32 that multiplies the row. Such a
// struct has only `Unscaled`, the decoder of those blocks.
#pragma once

#include "generated/blocks.h"
#include "panel.h"

namespace metalq {

constexpr int kRunValues = 32;
constexpr int kRunWords = kRunValues / 4;
constexpr int kMostBlockRuns = 8;

// A value is scale * code, or scale * code + offset. A group of 16 or 32 values shares both.
// A scale is extreme if it may lie anywhere in float32's range. Others have at most 22 bits.
template <int kValuesPerScale, bool kWithOffset, bool kWithExtremeScale = false>
struct DecodedRun {
  static_assert(kValuesPerScale == 16 || kValuesPerScale == 32);
  static constexpr int kGroupValues = kValuesPerScale;
  static constexpr int kGroups = kRunValues / kGroupValues;
  static constexpr bool kHasOffset = kWithOffset;
  static constexpr bool kHasExtremeScale = kWithExtremeScale;

  Bytes codes[kRunWords];  // in two's complement; value i is byte i % 4 of codes[i / 4]
  Floats scale[kGroups];
  Floats offset[kGroups];  // read only if kHasOffset
};

// A vector at a time: assigning the whole struct would go through memory.
template <class Run>
METALQ_INLINE void copy_run(const Run& source, Run& target) {
  UNROLL for (int word = 0; word < kRunWords; ++word)
    target.codes[word] = source.codes[word];
  UNROLL for (int group = 0; group < Run::kGroups; ++group) {
    target.scale[group] = source.scale[group];
    if constexpr (Run::kHasOffset) target.offset[group] = source.offset[group];
  }
}

// Bits `first` to `first + count - 1` of every byte, moved to start at bit `to`.
METALQ_INLINE Bytes bit_field(Words words, int first, int count, int to = 0) {
  const uint32_t mask = ((1u << count) - 1) << to;
  return Bytes((first >= to ? words >> (first - to) : words << (to - first)) & mask * 0x01010101);
}

// Bits `first` to `first + count - 1` of every word.
METALQ_INLINE Ints word_field(Words words, int first, int count) {
  return Ints(words >> first & ((1u << count) - 1));
}

// Byte `index` of every word, with its sign.
METALQ_INLINE Ints signed_byte(Words words, int index) {
  return Ints(words << (24 - 8 * index)) >> 24;
}

// Adds `step` to byte i of each word of `codes` if bit i of that nibble of `flags` is set.
METALQ_INLINE Bytes add_by_nibble(Bytes codes, uint8_t step, Words flags, int nibble) {
  const Words bits = Words{} + (0x08040201u << 4 * (nibble % 2));
  return simd::add_where_set(codes, step, simd::repeat_byte(flags, nibble / 2), Bytes(bits));
}

// A word of a run whose values 0 to 15 are the low nibbles of sixteen bytes, and the rest the high.
METALQ_INLINE Bytes split_nibbles(const Quad& bytes, int word) {
  return bit_field(bytes[word % 4], 4 * (word / 4), 4);
}

// The float16 in the low half of each word.
METALQ_INLINE Floats low_float16(Words words) {
  return simd::from_float16(simd::low_halves(words));
}

// The float16 that starts each row of a block.
METALQ_INLINE Floats first_float16(Panel block) {
  // Inserting a few lanes one by one is quicker than transposing them.
  if constexpr (kLanes > 8) return low_float16(block.quad(0)[0]);
  Halves halves{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    halves[lane] = simd::load<uint16_t>(block.first + lane * block.stride);
  return simd::from_float16(halves);
}

}  // namespace metalq
