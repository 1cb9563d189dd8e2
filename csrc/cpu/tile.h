// A tile is some tokens, held in the form that a format's product reads. The loops around it are
// compiled once for all formats, and a call covers whole rows, so its being virtual costs nothing.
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

  // Adds each token's product with `panel` and those below it to `sums`, which is [tokens, panels].
  // There is one panel, or kMaxPanels if there is more than one token.
  virtual void multiply(Panel panel, int panels, Floats* sums) const = 0;

 protected:
  ~Tile() = default;
};

}  // namespace metalq
