// Every dense product, a tile of tokens by a panel of rows at a time. Each output is summed by one
// thread in one order, so its bits depend neither on the thread count nor on the other tokens.
#include <algorithm>
#include <vector>

#include "float_io.h"
#include "gate.h"
#include "kernels.h"
#include "parallel.h"
#include "shared_tiles.h"

namespace metalq {
namespace {

// Every panel reads the whole tile, so it should fit the second-level cache; but it needs enough
// tokens to repay decoding the weights.
int64_t tokens_per_tile(int64_t tokens, int64_t token_bytes) {
  constexpr int64_t kTileBytes = 512 * 1024, kMinTokens = 24;
  const int64_t most = std::clamp<int64_t>(kTileBytes / token_bytes, kMinTokens, Tile::kMaxTokens);
  return divide_up(tokens, divide_up(tokens, most));
}

// Rows of a matrix that are multiplied together. Only a single panel can have spare lanes.
struct Band {
  int64_t first_row;
  int panels;
  int lanes;
};

// A call with few enough tokens for one tile.
class TileCall {
 public:
  explicit TileCall(const LinearArgs& args) : args_(args), outputs_(args.outputs()), tiles_(args) {}

  void run(ThreadPool pool) {
    const int64_t width = args_.width(), token_cycles = 2 * width;
    parallel_for(pool, args_.tokens, token_cycles,
                 [&](int64_t begin, int64_t end) { tiles_.fill(begin, end); });
    int64_t panels = 0;
    for (int index = 0; index < sections(); ++index) panels += divide_up(rows_of(index), kLanes);
    const int64_t panel_cycles = (width + width * args_.tokens / 4) * (args_.gate ? 2 : 1);
    balanced_for(pool, panels, Tile::kMaxPanels, panel_cycles,
                 [&](int64_t begin, int64_t end) { compute_panels(begin, end); });
  }

 private:
  using Sums = Floats[Tile::kMaxTokens * Tile::kMaxPanels];  // [tokens, panels]

  // The projections that have columns of their own in the result.
  int sections() const { return args_.gate ? 1 : kMostProjections; }
  int64_t rows_of(int index) const { return args_.projections[index].weight.rows; }

  // Panels are numbered through one section after another.
  void compute_panels(int64_t begin, int64_t end) const {
    int64_t first_panel = 0, first_column = 0;
    for (int index = 0; index < sections(); ++index) {
      compute_rows(index, std::max<int64_t>(begin - first_panel, 0) * kLanes,
                   std::min((end - first_panel) * kLanes, rows_of(index)), first_column);
      first_panel += divide_up(rows_of(index), kLanes);
      first_column += rows_of(index);
    }
  }

  void compute_rows(int index, int64_t row, int64_t end, int64_t first_column) const {
    // A few tokens wait for memory, and do better with fewer rows in flight.
    constexpr int kFewTokens = 2;
    while (row < end) {
      const bool takes_most = args_.tokens > kFewTokens && row + Tile::kMaxPanels * kLanes <= end;
      const Band band{row, takes_most ? Tile::kMaxPanels : 1,
                      static_cast<int>(std::min<int64_t>(kLanes, end - row))};
      Sums sums;
      project(index, band, sums);
      if (args_.gate) gate(band, sums);
      store(sums, band, first_column);
      row += band.panels * kLanes;
    }
  }

  void project(int index, Band band, Floats* sums) const {
    const auto& [format, weight, bias] = args_.projections[index];
    const Tile& tile = tiles_.of_projection(index);
    const Panel panel{weight.data + band.first_row * weight.row_stride, weight.row_stride};
    sums[0] = Floats{};  // apart, to spare one token a call to memset
    std::fill_n(sums + 1, args_.tokens * band.panels - 1, Floats{});
    if (band.lanes == kLanes) {
      format->product->multiply(tile, panel, band.panels, sums);
    } else {
      const int64_t row_bytes = weight.width / format->block_values * format->block_bytes;
      std::vector<uint8_t> zeros(kLanes * row_bytes);
      const Panel padded = pad_panel(panel, band.lanes, row_bytes, zeros.data(), row_bytes);
      format->product->multiply(tile, padded, 1, sums);
    }
    if (!bias) return;
    for (int i = 0; i < band.panels; ++i) {
      const void* own = element(bias, args_.type, band.first_row + i * kLanes);
      const Floats values = load_floats(own, args_.type, band.lanes);
      for (int64_t token = 0; token < args_.tokens; ++token)
        sums[token * band.panels + i] += values;
    }
  }

  void gate(Band band, Floats* sums) const {
    Sums ups;
    project(1, band, ups);
    for (int64_t i = 0; i < args_.tokens * band.panels; ++i) {
      sums[i] = apply_gate(sums[i], ups[i], *args_.gate);
    }
  }

  void store(const Floats* sums, Band band, int64_t first_column) const {
    const FloatType type = args_.type;
    for (int64_t token = 0; token < args_.tokens; ++token) {
      for (int i = 0; i < band.panels; ++i) {
        const int64_t at = token * outputs_ + first_column + band.first_row + i * kLanes;
        Floats values = sums[token * band.panels + i];
        if (args_.residual) {
          values = load_floats(element(args_.residual, type, at), type, band.lanes) +
                   args_.scale * values;
        }
        store_floats(element(args_.out, type, at), type, values, band.lanes);
      }
    }
  }

  const LinearArgs& args_;
  const int64_t outputs_;
  SharedTiles tiles_;
};

}  // namespace

void linear(const LinearArgs& args, ThreadPool pool) {
  const int64_t outputs = args.outputs();
  if (args.tokens == 0 || outputs == 0) return;
  const int64_t step = tokens_per_tile(args.tokens, SharedTiles::token_bytes(args));
  for (int64_t first = 0; first < args.tokens; first += step) {
    LinearArgs part = args;
    part.tokens = std::min(step, args.tokens - first);
    part.x = element(args.x, args.type, first * args.width());
    part.out = element(args.out, args.type, first * outputs);
    if (args.residual) part.residual = element(args.residual, args.type, first * outputs);
    TileCall(part).run(pool);
  }
}

}  // namespace metalq
