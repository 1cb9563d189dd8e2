// Blocks of integer codes with one float16 scale, and for Q4_1 and Q5_1 an offset.
#pragma once

#include "../affine_search.h"
#include "../scale_search.h"
#include "format.h"

namespace metalq::encoders {

// Writes the scale at the start of the block.
template <class Levels, class Writer>
void encode_scaled(Run block, const Levels& levels, Sweeps sweeps, Writer& out, Ints* codes) {
  const Floats scale = fit_half_scale(block, levels, sweeps);
  out.put_half(0, scale);
  levels.assign(block, scale, codes);
}

// Writes the scale and the offset at the start of the block.
template <class Writer>
void encode_affine(Run block, Integers levels, Writer& out, Ints* codes) {
  const Affine map = fit_affine(block, levels, HalfAffine{});
  out.put_half(0, map.scale);
  out.put_half(2, map.offset);
  assign_affine(block, levels, map, codes);
}

struct Q2_0 : Format<Q2_0_Block> {
  void encode(Run block, Writer& out) const {
    Ints codes[kValues];
    // The first trial holds ternary weights exactly.
    encode_scaled(block, Integers(-1, 2), {{1, 0.25f, 13}, {-1.5f, -0.5f, 4}}, out, codes);
    out.put_plane<2, 1>(2, codes, kValues);
  }
};

struct Q4_0 : Format<Q4_0_Block> {
  void encode(Run block, Writer& out) const {
    Ints codes[kValues];
    encode_scaled(block, Integers(-8, 7), {{-8, 0.25f, 6}, {-8.25f, -0.25f, 4}, {7, 0.4f, 3}}, out,
                  codes);
    out.put_plane<4, 16>(2, codes, kValues);
  }
};

struct Q5_0 : Format<Q5_0_Block> {
  void encode(Run block, Writer& out) const {
    Ints codes[kValues];
    encode_scaled(block, Integers(-16, 15), {{-16, 0.25f, 9}, {-16.25f, -0.25f, 4}, {15, 0.4f, 2}},
                  out, codes);
    out.put_plane<1, 1>(2, codes, kValues, 4);
    out.put_plane<4, 16>(6, codes, kValues);
  }
};

struct Q8_0 : Format<Q8_0_Block> {
  void encode(Run block, Writer& out) const {
    Ints codes[kValues];
    // ggml never writes -128, so its kernels are free to negate a code.
    encode_scaled(block, Integers(-127, 127, 0), {{127, -1, 8}}, out, codes);
    out.put_plane<8, 1>(2, codes, kValues);
  }
};

struct Q4_1 : Format<Q4_1_Block> {
  void encode(Run block, Writer& out) const {
    Ints codes[kValues];
    encode_affine(block, Integers(0, 15), out, codes);
    out.put_plane<4, 16>(4, codes, kValues);
  }
};

struct Q5_1 : Format<Q5_1_Block> {
  void encode(Run block, Writer& out) const {
    Ints codes[kValues];
    encode_affine(block, Integers(0, 31), out, codes);
    out.put_plane<1, 1>(4, codes, kValues, 4);
    out.put_plane<4, 16>(8, codes, kValues);
  }
};

}  // namespace metalq::encoders
