// The tiles that a call's matrices read: one for each form, so that x is rounded only once for it.
#pragma once

#include <variant>

#include "float_tile.h"
#include "kernels.h"
#include "norm.h"
#include "rounded_tile.h"

namespace metalq {

class SharedTiles {
 public:
  explicit SharedTiles(const LinearArgs& args) : args_(args) {
    for (int index = 0; index < kMostProjections; ++index) {
      if (!is_used(args, index)) continue;
      const int first = first_alike(args, index);
      tiles_[index] = first == index ? make_tile(index) : tiles_[first];
    }
  }

  // What a token adds to the largest of them.
  static int64_t token_bytes(const LinearArgs& args) {
    int64_t bytes = 0;
    for (int index = 0; index < kMostProjections; ++index) {
      if (!is_used(args, index)) continue;
      const int groups = form_of(args, index).groups;
      bytes = std::max(bytes, groups == 0   ? FloatTile::token_bytes(args.width())
                              : groups == 1 ? RoundedTile<1>::token_bytes(args.width())
                                            : RoundedTile<2>::token_bytes(args.width()));
    }
    return bytes;
  }

  // Threads may fill different tokens at once.
  void fill(int64_t begin, int64_t end) {
    constexpr FloatType kFloat = FloatType::kFloat32;
    const int64_t width = args_.width();
    const bool is_ready = args_.type == kFloat && !args_.norm.weight;
    Scratch<float> prepared(is_ready ? 0 : width);
    for (int64_t token = begin; token < end; ++token) {
      const void* x = element(args_.x, args_.type, token * width);
      if (args_.norm.weight) {
        normalize(x, args_.type, args_.norm, prepared.data(), kFloat, width);
      } else if (!is_ready) {
        convert(x, args_.type, prepared.data(), kFloat, width);
      }
      const float* values = is_ready ? static_cast<const float*>(x) : prepared.data();
      for (int index = 0; index < kMostProjections; ++index) {
        if (owned_[index].index() != 0) tiles_[index]->set_token(token, values);
      }
    }
  }

  const Tile& of_projection(int index) const { return *tiles_[index]; }

 private:
  static bool is_used(const LinearArgs& args, int index) {
    return args.projections[index].weight.rows > 0;
  }

  static TileForm form_of(const LinearArgs& args, int index) {
    return args.projections[index].format->product->form;
  }

  static int first_alike(const LinearArgs& args, int index) {
    int first = 0;
    while (!(is_used(args, first) && form_of(args, first) == form_of(args, index))) ++first;
    return first;
  }

  Tile* make_tile(int index) {
    const auto [groups, code_shift] = form_of(args_, index);
    const int64_t width = args_.width();
    const int tokens = args_.tokens;
    if (groups == 0) return &owned_[index].emplace<FloatTile>(width, tokens);
    if (groups == 1) return &owned_[index].emplace<RoundedTile<1>>(width, tokens, code_shift);
    return &owned_[index].emplace<RoundedTile<2>>(width, tokens, code_shift);
  }

  const LinearArgs& args_;
  std::variant<std::monostate, FloatTile, RoundedTile<1>, RoundedTile<2>> owned_[kMostProjections];
  Tile* tiles_[kMostProjections] = {};
};

}  // namespace metalq
