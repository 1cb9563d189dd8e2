// Four-bit codes that index sixteen uneven levels.
#pragma once

#include "../two_level.h"
#include "integer_blocks.h"

namespace metalq::encoders {

template <class Block>
struct TableFormat : Format<Block> {
  static constexpr int kCodebookSize = LevelTable::kSize;
  LevelTable levels;

  explicit TableFormat(const int8_t* codebook) : levels(codebook) {}
};

// The IQ4 levels run from -127 to 113, and a negative scale swaps the two ends.
constexpr Sweep kIq4BeyondLow = {-127, -5, 4}, kIq4WithinLow = {-121.25f, 5.75f, 4};
constexpr Sweep kIq4AroundHigh = {101, 6, 6};

struct IQ4_NL : TableFormat<IQ4_NL_Block> {
  using TableFormat::TableFormat;

  void encode(Run block, Writer& out) const {
    Ints codes[kValues];
    encode_scaled(block, levels, {kIq4BeyondLow, kIq4WithinLow, kIq4AroundHigh}, out, codes);
    out.put_plane<4, 16>(2, codes, kValues);
  }
};

struct IQ4_XS : TableFormat<IQ4_XS_Block> {
  using TableFormat::TableFormat;

  void encode(Run block, Writer& out) const {
    const ScaledParts fit = fit_scaled_parts(
        block, 32, levels, {kIq4BeyondLow, kIq4WithinLow, kIq4AroundHigh}, Integers(-32, 31));
    out.put_half(0, fit.half);
    out.put_plane<2, 1>(2, fit.multipliers, 8, 4);
    out.put_plane<4, 1>(4, fit.multipliers, 8);
    out.put_plane<4, 16>(8, fit.codes, kValues);
  }
};

// The scale is 2^(exponent - 128), and the levels reach 12.
struct MXFP4 : TableFormat<MXFP4_Block> {
  using TableFormat::TableFormat;

  void encode(Run block, Writer& out) const {
    // This puts the peak in [8, 16). The floor keeps every trial's scale a normal float.
    const Ints usual = max((Ints(abs(block.extreme())) >> 23) - 2, splat(3));
    const Floats per_scale = Floats((255 - usual) << 23);
    Floats values[kValues];
    for (int i = 0; i < kValues; ++i) values[i] = block.values[i] * per_scale;
    const Run scaled = {values, block.weights, kValues};

    Ints best{};
    Floats least = splat(kInfinity);
    for (const int change : {0, 1, -1}) {
      const Floats error = levels.residuals(scaled, power_of_two(splat(change))).rr;
      best = error < least ? splat(change) : best;
      least = min(error, least);
    }
    Ints codes[kValues];
    const Ints exponent = usual + best - 128;
    levels.assign(block, power_of_two(exponent), power_of_two(-exponent), codes);
    out.put(0, 0, 8, usual + best);
    out.put_plane<4, 16>(1, codes, kValues);
  }

 private:
  static Floats power_of_two(Ints exponent) { return Floats((exponent + 127) << 23); }
};

}  // namespace metalq::encoders
