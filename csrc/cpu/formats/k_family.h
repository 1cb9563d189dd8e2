// What the K formats share. A block has eight runs, whose scales are small integers times a float16
// factor. Codes lie in planes: 32 bytes hold some bits of each value of several runs, the first run
// in the lowest bits.
#pragma once

#include "../decoder.h"

namespace metalq {

// Keeps 32 bytes for all the runs that share them. Clang would load and transpose them for each.
template <int kBits>
class Planes {
 public:
  METALQ_INLINE explicit Planes(Panel first, Order order = Order::kByLane, int step = kRunValues)
      : next_(first), order_(order), step_(step) {}

  // Moves to run `index`, from the one before it.
  METALQ_INLINE void reach(int index) {
    first_bit_ = kBits * index % 8;
    if (first_bit_ > 0) return;
    bytes_[0] = next_.quad(0, order_);
    bytes_[1] = next_.quad(16, order_);
    next_ = next_.from(step_);
  }

  // The run's bits for one word of codes, starting at bit `to` of each byte.
  METALQ_INLINE Bytes bits(int word, int to = 0) const {
    return bit_field(bytes_[word / 4][word % 4], first_bit_, kBits, to);
  }

  // Adds `step` to the codes whose one bit is set.
  METALQ_INLINE Bytes add_to(Bytes codes, int word, uint8_t step) const {
    static_assert(kBits == 1);
    const Words bit = Words{} + (0x01010101u << first_bit_);
    return simd::add_where_set(codes, step, Bytes(bytes_[word / 4][word % 4]), Bytes(bit));
  }

 private:
  Panel next_;
  Order order_;
  int step_;
  int first_bit_ = 0;
  Quad bytes_[2] = {};
};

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
