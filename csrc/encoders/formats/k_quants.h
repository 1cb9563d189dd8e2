// Super-blocks of integer codes.
#pragma once

#include "../two_level.h"
#include "format.h"

namespace metalq::encoders {

struct Q2_K : Format<Q2_K_Block> {
  void encode(Run block, Writer& out) const {
    const AffineParts fit = fit_affine_parts(block, 16, Integers(0, 3), Integers(0, 15));
    for (int p = 0; p < 16; ++p) out.put(p, 0, 8, fit.scales[p] | fit.minimums[p] << 4);
    out.put_plane<2, 32>(16, fit.codes, kValues);
    out.put_half(80, fit.scale_unit);
    out.put_half(82, fit.minimum_unit);
  }
};

struct Q3_K : Format<Q3_K_Block> {
  void encode(Run block, Writer& out) const {
    const ScaledParts fit =
        fit_scaled_parts(block, 16, Integers(-4, 3),
                         {{-4, 0.25f, 5}, {-4.25f, -0.25f, 3}, {3, 0.4f, 3}}, Integers(-32, 31));
    out.put_plane<1, 32>(0, fit.codes, kValues, 2);
    out.put_plane<2, 32>(32, fit.codes, kValues);
    out.put_plane<4, 8>(96, fit.multipliers, 16);
    out.put_plane<2, 4>(104, fit.multipliers, 16, 4);
    out.put_half(108, fit.half);
  }
};

// The first sixteen bytes of Q4_K and Q5_K. The last four parts borrow the top bits of the others.
template <class Writer>
void put_six_bit_parts(const AffineParts& fit, Writer& out) {
  out.put_half(0, fit.scale_unit);
  out.put_half(2, fit.minimum_unit);
  for (int p = 0; p < 4; ++p) {
    out.put(4 + p, 0, 8, fit.scales[p] | fit.scales[p + 4] >> 4 << 6);
    out.put(8 + p, 0, 8, fit.minimums[p] | fit.minimums[p + 4] >> 4 << 6);
    out.put(12 + p, 0, 8, (fit.scales[p + 4] & 15) | fit.minimums[p + 4] << 4);
  }
}

struct Q4_K : Format<Q4_K_Block> {
  void encode(Run block, Writer& out) const {
    const AffineParts fit = fit_affine_parts(block, 32, Integers(0, 15), Integers(0, 63));
    put_six_bit_parts(fit, out);
    out.put_plane<4, 32>(16, fit.codes, kValues);
  }
};

struct Q5_K : Format<Q5_K_Block> {
  void encode(Run block, Writer& out) const {
    const AffineParts fit = fit_affine_parts(block, 32, Integers(0, 31), Integers(0, 63));
    put_six_bit_parts(fit, out);
    out.put_plane<1, 32>(16, fit.codes, kValues, 4);
    out.put_plane<4, 32>(48, fit.codes, kValues);
  }
};

struct Q6_K : Format<Q6_K_Block> {
  void encode(Run block, Writer& out) const {
    const ScaledParts fit =
        fit_scaled_parts(block, 16, Integers(-32, 31), {{-32, 1 / 3.0f, 16}, {-32.4f, -0.4f, 2}},
                         Integers(-128, 127, 0));
    out.put_plane<4, 64>(0, fit.codes, kValues);
    out.put_plane<2, 32>(128, fit.codes, kValues, 4);
    out.put_plane<8, 1>(192, fit.multipliers, 16);
    out.put_half(208, fit.half);
  }
};

}  // namespace metalq::encoders
