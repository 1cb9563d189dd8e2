// What the K formats share. A block has eight runs, whose scales are small integers times a float16
// factor. Codes lie in planes: 32 bytes hold some bits of each value of several runs, the first run
// in the lowest bits.
#pragma once

#include "../decoder.h"

namespace metalq {

using RunBytes = std::array<Bytes, kRunWords>;

METALQ_INLINE RunBytes run_bytes(Panel panel) {
  const Quad front = panel.quad(0), back = panel.quad(16);
  return {Bytes(front[0]), Bytes(front[1]), Bytes(front[2]), Bytes(front[3]),
          Bytes(back[0]),  Bytes(back[1]),  Bytes(back[2]),  Bytes(back[3])};
}

// The bits of run `index`, moved to start at bit `to` of each byte.
template <int kBits>
METALQ_INLINE RunBytes plane(Panel planes, int index, int to = 0) {
  constexpr int kRunsInByte = 8 / kBits;
  RunBytes bytes = run_bytes(planes.from(kRunValues * (index / kRunsInByte)));
  UNROLL for (int word = 0; word < kRunWords; ++word) {
    bytes[word] = bit_field(Words(bytes[word]), kBits * (index % kRunsInByte), kBits, to);
  }
  return bytes;
}

METALQ_INLINE Floats last_float16(Panel block, int block_bytes) {
  return low_float16(block.quad(block_bytes - 16)[3] >> 16);
}

// `scales` has a signed byte for every sixteen values of the block.
METALQ_INLINE void set_signed_scales(DecodedRun<16, false>& run,
                                     Floats factor,
                                     const Quad& scales,
                                     int index) {
  UNROLL for (int group = 0; group < 2; ++group) {
    const Ints scale = signed_byte(scales[index / 2], 2 * (index % 2) + group);
    run.scale[group] = factor * simd::to_floats(scale);
  }
}

// Two float16 factors: of the scales, and of the minima, which are subtracted.
class Factors {
 public:
  METALQ_INLINE explicit Factors(Words pair)
      : of_scales_(low_float16(pair)), of_offsets_(-low_float16(pair >> 16)) {}

  METALQ_INLINE Floats scale(Ints scale) const { return of_scales_ * simd::to_floats(scale); }
  METALQ_INLINE Floats offset(Ints minimum) const { return of_offsets_ * simd::to_floats(minimum); }

 private:
  Floats of_scales_, of_offsets_;
};

// The start of a Q4_K or Q5_K block: the factors, then a six-bit scale and minimum for each run.
// Words 1 and 2 hold those of runs 0 to 3, and in their spare bits the high pairs of runs 4 to 7,
// whose low nibbles are in word 3.
class ScalesAndMinima {
 public:
  METALQ_INLINE explicit ScalesAndMinima(const Quad& words)
      : factors_(words[0]),
        scales_{bit_field(words[1], 0, 6),
                bit_field(words[3], 0, 4) | bit_field(words[1], 6, 2, 4)},
        minima_{bit_field(words[2], 0, 6),
                bit_field(words[3], 4, 4) | bit_field(words[2], 6, 2, 4)} {}

  // A run that lacks only its codes.
  METALQ_INLINE DecodedRun<32, true> run(int index) const {
    DecodedRun<32, true> run{};
    run.scale[0] = factors_.scale(word_field(Words(scales_[index / 4]), 8 * (index % 4), 8));
    run.offset[0] = factors_.offset(word_field(Words(minima_[index / 4]), 8 * (index % 4), 8));
    return run;
  }

 private:
  Factors factors_;
  Bytes scales_[2], minima_[2];
};

}  // namespace metalq
