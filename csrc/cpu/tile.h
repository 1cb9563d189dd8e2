// A tile is some tokens, held in the form that a format's product reads. The loops around a product
// are compiled once for all formats, and a call covers whole rows, so its being indirect is free.
#pragma once

#include "panel.h"

namespace metalq {

class Tile {
 public:
  static constexpr int kMaxTokens = 64;
  // Loading activations is what limits many tokens, and panels share each load.
  static constexpr int kMaxPanels = simd::kRegisters >= 32 ? 2 : 1;

  // Threads may set different tokens at once.
  virtual void set_token(int token, const float* values) = 0;

 protected:
  ~Tile() = default;
};

// Formats with the same form can share a tile.
struct TileForm {
  int groups = 0;      // of a RoundedTile, or none for a FloatTile
  int code_shift = 0;  // what a RoundedTile's weights have had added to their codes

  bool operator==(const TileForm& other) const {
    return groups == other.groups && code_shift == other.code_shift;
  }
};

struct Product {
  TileForm form;
  // Puts each token's product with `panel` and those below it in `sums`: [tokens, panels] of zeros.
  // There is one panel, or kMaxPanels if there is more than one token.
  void (*multiply)(const Tile& tile, Panel panel, int panels, Floats* sums);
};

}  // namespace metalq
