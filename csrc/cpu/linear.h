// x @ weight.T + bias, a tile of tokens by a panel of rows at a time. Each output is summed by one
// thread in one order, so its bits depend neither on the thread count nor on the other tokens.
#pragma once

#include <algorithm>
#include <vector>

#include "float_io.h"
#include "kernels.h"
#include "panel.h"
#include "parallel.h"
#include "tile.h"

namespace metalq {

// Every panel reads the whole tile, so it should fit the second-level cache; but it needs enough
// tokens to repay decoding the weights.
inline int64_t tokens_per_tile(int64_t tokens, int64_t token_bytes) {
  constexpr int64_t kTileBytes = 512 * 1024, kMinTokens = 24;
  const int64_t most = std::clamp<int64_t>(kTileBytes / token_bytes, kMinTokens, Tile::kMaxTokens);
  return divide_up(tokens, divide_up(tokens, most));
}

inline void fill_tile(Tile& tile, const LinearArgs& args, int64_t begin, int64_t end) {
  const int64_t width = args.weight.width;
  std::vector<float> widened(args.type == FloatType::kFloat32 ? 0 : width);
  for (int64_t token = begin; token < end; ++token) {
    const void* values = element(args.x, args.type, token * width);
    if (args.type != FloatType::kFloat32) {
      convert(values, args.type, widened.data(), FloatType::kFloat32, width);
      values = widened.data();
    }
    tile.set_token(token, static_cast<const float*>(values));
  }
}

// Computes the outputs from `first_row` on. Each of the panels has `rows` real rows.
inline void multiply_panels(const Tile& tile,
                            const LinearArgs& args,
                            Panel panel,
                            int panels,
                            int64_t first_row,
                            int rows) {
  Floats sums[Tile::kMaxTokens * Tile::kMaxPanels];
  std::memset(sums, 0, args.tokens * panels * sizeof(Floats));
  tile.multiply(panel, panels, sums);

  const FloatType type = args.type;
  for (int i = 0; i < panels; ++i) {
    const int64_t row = first_row + i * kLanes;
    const Floats bias =
        args.bias ? load_floats(element(args.bias, type, row), type, rows) : Floats{};
    for (int64_t token = 0; token < args.tokens; ++token) {
      void* out = element(args.out, type, token * args.weight.rows + row);
      store_floats(out, type, sums[token * panels + i] + bias, rows);
    }
  }
}

inline void multiply_rows(
    const Tile& tile, const LinearArgs& args, int64_t row_bytes, int64_t row, int64_t end) {
  const PackedMatrix& weight = args.weight;
  const auto panel_at = [&](int64_t row) {
    return Panel{weight.data + row * weight.row_stride, weight.row_stride};
  };
  // A few tokens wait for memory, and do better with fewer rows in flight.
  constexpr int kFewTokens = 2;
  while (row + kLanes <= end) {
    const bool takes_most = args.tokens > kFewTokens && row + Tile::kMaxPanels * kLanes <= end;
    const int panels = takes_most ? Tile::kMaxPanels : 1;
    multiply_panels(tile, args, panel_at(row), panels, row, kLanes);
    row += panels * kLanes;
  }
  if (row < end) {
    std::vector<uint8_t> zeros(kLanes * row_bytes);
    const Panel padded = pad_panel(panel_at(row), end - row, row_bytes, zeros.data(), row_bytes);
    multiply_panels(tile, args, padded, 1, row, end - row);
  }
}

METALQ_OUTLINE inline void linear_tile(Tile& tile,
                                       const LinearArgs& args,
                                       int64_t row_bytes,
                                       ThreadPool pool) {
  const int64_t width = args.weight.width, token_cycles = 2 * width;
  parallel_for(pool, args.tokens, token_cycles,
               [&](int64_t begin, int64_t end) { fill_tile(tile, args, begin, end); });
  const int64_t rows = args.weight.rows, panel_cycles = width + width * args.tokens / 4;
  parallel_for(pool, divide_up(rows, kLanes), panel_cycles, [&](int64_t begin, int64_t end) {
    multiply_rows(tile, args, row_bytes, begin * kLanes, std::min(end * kLanes, rows));
  });
}

template <class FormatTile>
void linear(const LinearArgs& args, ThreadPool pool) {
  if (args.tokens == 0 || args.weight.rows == 0) return;
  const int64_t width = args.weight.width;
  const int64_t step = tokens_per_tile(args.tokens, FormatTile::token_bytes(width));
  for (int64_t first = 0; first < args.tokens; first += step) {
    LinearArgs part = args;
    part.tokens = std::min(step, args.tokens - first);
    part.x = element(args.x, args.type, first * width);
    part.out = element(args.out, args.type, first * args.weight.rows);
    FormatTile tile(width, part.tokens);
    linear_tile(tile, part, FormatTile::row_bytes(width), pool);
  }
}

}  // namespace metalq
