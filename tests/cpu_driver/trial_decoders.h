// Decoders that reach what no shipped format does yet: super-blocks, a scale for every sixteen
// values, offsets and codebooks. They hold the kernels to everything that decoder.h promises.
#pragma once

#include "decoder.h"

namespace metalq::trial {

// Byte `index` of sixteen, with its sign.
METALQ_INLINE Ints signed_byte(const Quad& bytes, int index) {
  return Ints(bytes[index / 4] << (24 - 8 * (index % 4))) >> 24;
}

// Sixteen bytes of scale and minimum nibbles, 64 bytes of two-bit codes, two float16 factors.
struct Q2_K {
  static constexpr int kBlockValues = 256, kBlockBytes = 84;
  static constexpr int kMinCode = 0, kMaxCode = 3;
  using Run = DecodedRun<16, true>;

  Panel block;
  Quad nibbles;
  Words factors;

  METALQ_INLINE explicit Q2_K(Panel block)
      : block(block), nibbles(block.quad(0)), factors(block.quad(68)[3]) {}

  METALQ_INLINE Run run(int index) const {
    Run run{};
    UNROLL for (int group = 0; group < 2; ++group) {
      const Ints pair = signed_byte(nibbles, 2 * index + group);
      run.scale[group] = low_float16(factors) * simd::to_floats(pair & 15);
      run.offset[group] = -(low_float16(factors >> 16) * simd::to_floats(pair >> 4 & 15));
      const Quad codes = block.quad(16 + 32 * (index / 4) + 16 * group);
      UNROLL for (int word = 0; word < 4; ++word) {
        run.codes[4 * group + word] = bit_field(codes[word], 2 * (index % 4), 2);
      }
    }
    return run;
  }
};

// 128 bytes of low nibbles, 64 of high bit pairs, sixteen signed scales, a float16 factor.
struct Q6_K {
  static constexpr int kBlockValues = 256, kBlockBytes = 210;
  static constexpr int kMinCode = -32, kMaxCode = 31;
  using Run = DecodedRun<16, false>;

  Panel block;
  Quad scales;
  Floats factor;

  METALQ_INLINE explicit Q6_K(Panel block)
      : block(block), scales(block.quad(192)), factor(low_float16(block.quad(194)[3] >> 16)) {}

  METALQ_INLINE Run run(int index) const {
    const int half = index / 4, quarter = index % 4;
    Run run{};
    UNROLL for (int group = 0; group < 2; ++group) {
      run.scale[group] = factor * simd::to_floats(signed_byte(scales, 2 * index + group));
      const Quad low = block.quad(64 * half + 32 * (quarter % 2) + 16 * group);
      const Quad high = block.quad(128 + 32 * half + 16 * group);
      UNROLL for (int word = 0; word < 4; ++word) {
        const Bytes top = Bytes(Words(bit_field(high[word], 2 * quarter, 2)) << 4);
        run.codes[4 * group + word] = (bit_field(low[word], 4 * (quarter / 2), 4) | top) - 32;
      }
    }
    return run;
  }
};

// Q4_0's layout, with each nibble an index into a codebook that the test passes to the compiler.
struct IQ4_NL {
  static constexpr int kBlockValues = 32, kBlockBytes = 18;
  static constexpr int kMinCode = -127, kMaxCode = 113;
  static constexpr int8_t kCodebook[16] = {IQ4_NL_CODEBOOK};
  using Run = DecodedRun<32, false>;

  Panel block;

  METALQ_INLINE explicit IQ4_NL(Panel block) : block(block) {}

  METALQ_INLINE Run run(int) const {
    Run run{};
    run.scale[0] = low_float16(block.quad(0)[0]);
    const Quad nibbles = block.quad(2);
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      run.codes[word] = simd::lookup(kCodebook, bit_field(nibbles[word % 4], 4 * (word / 4), 4));
    }
    return run;
  }
};

}  // namespace metalq::trial
