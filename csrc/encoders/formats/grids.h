// Super-blocks whose codes index a grid of magnitudes.
#pragma once

#include "../grid.h"
#include "../two_level.h"
#include "format.h"

namespace metalq::encoders {

template <class Block, class Levels>
struct GridFormat : Format<Block> {
  static constexpr int kCodebookSize = Levels::kCodebookSize;
  Levels grid;

  explicit GridFormat(const int8_t* codebook) : grid(codebook) {}

  ScaledParts fit_parts(Run block, int part_size, Sweeps sweeps, float unit_factor) const {
    return fit_scaled_parts(block, part_size, grid, sweeps, OddIntegers{}, unit_factor);
  }
};

template <class Writer>
void put_seven_signs(int byte, int shift, const Ints* codes, Writer& out) {
  for (int i = 0; i < 7; ++i) out.put(byte, shift + i, 1, codes[i] >> kSignBit);
}

// The word that IQ2_XXS and IQ3_XXS keep for each part: its signs, then its multiplier.
template <class Writer>
void put_part_word(int byte, const Ints* codes, Ints multiplier, Writer& out) {
  for (int g = 0; g < 4; ++g) put_seven_signs(byte, 7 * g, codes + 8 * g, out);
  out.put(byte, 28, 4, multiplier);
}

// Every grid has an entry of its smallest magnitude alone, which suits a flat run: hence the last
// sweep of each format.
constexpr Sweep kIq2Sweep = {31, 4, 9}, kIq2Flat = {8, 0, 1};

struct IQ2_XXS : GridFormat<IQ2_XXS_Block, Grid<8, 256, 3, Signs::kEven>> {
  using GridFormat::GridFormat;

  void encode(Run block, Writer& out) const {
    const ScaledParts fit = fit_parts(block, 32, {kIq2Sweep, kIq2Flat}, 0.125f);
    out.put_half(0, fit.half);
    for (int p = 0; p < 8; ++p) {
      out.put_plane<8, 1>(2 + 8 * p, fit.codes + 32 * p, 4, 0, 8);
      put_part_word(6 + 8 * p, fit.codes + 32 * p, fit.multipliers[p], out);
    }
  }
};

struct IQ2_XS : GridFormat<IQ2_XS_Block, Grid<8, 512, 3, Signs::kEven>> {
  using GridFormat::GridFormat;

  void encode(Run block, Writer& out) const {
    const ScaledParts fit = fit_parts(block, 16, {kIq2Sweep, kIq2Flat}, 0.125f);
    out.put_half(0, fit.half);
    for (int g = 0; g < 32; ++g) {
      out.put(2 + 2 * g, 0, 9, fit.codes[8 * g]);
      put_seven_signs(2 + 2 * g, 9, fit.codes + 8 * g, out);
    }
    out.put_plane<4, 1>(66, fit.multipliers, 16);
  }
};

struct IQ2_S : GridFormat<IQ2_S_Block, Grid<8, 1024, 3, Signs::kFree>> {
  using GridFormat::GridFormat;

  void encode(Run block, Writer& out) const {
    const ScaledParts fit = fit_parts(block, 16, {kIq2Sweep, kIq2Flat}, 0.125f);
    out.put_half(0, fit.half);
    out.put_plane<8, 1>(2, fit.codes, 32, 0, 8);
    out.put_plane<1, 1>(34, fit.codes, kValues, kSignBit);
    out.put_plane<2, 1>(66, fit.codes, 32, 8, 8);
    out.put_plane<4, 1>(74, fit.multipliers, 16);
  }
};

struct IQ3_XXS : GridFormat<IQ3_XXS_Block, Grid<4, 256, 8, Signs::kEven>> {
  using GridFormat::GridFormat;

  void encode(Run block, Writer& out) const {
    const ScaledParts fit = fit_parts(block, 32, {{62, 5, 4}, {44, 4, 4}, {28, 0, 1}}, 0.25f);
    out.put_half(0, fit.half);
    out.put_plane<8, 1>(2, fit.codes, 64, 0, 4);
    for (int p = 0; p < 8; ++p) {
      put_part_word(66 + 4 * p, fit.codes + 32 * p, fit.multipliers[p], out);
    }
  }
};

struct IQ3_S : GridFormat<IQ3_S_Block, Grid<4, 512, 8, Signs::kFree>> {
  using GridFormat::GridFormat;

  void encode(Run block, Writer& out) const {
    const ScaledParts fit = fit_parts(block, 32, {{11, 1, 8}, {1, 0, 1}}, 1);
    out.put_half(0, fit.half);
    out.put_plane<8, 1>(2, fit.codes, 64, 0, 4);
    out.put_plane<1, 1>(66, fit.codes, 64, 8, 4);
    out.put_plane<1, 1>(74, fit.codes, kValues, kSignBit);
    out.put_plane<4, 1>(106, fit.multipliers, 8);
  }
};

}  // namespace metalq::encoders
