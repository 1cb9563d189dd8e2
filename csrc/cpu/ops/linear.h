// Every dense product, a tile of tokens by a panel of rows at a time. Each output is summed by one
// thread in one order, so its bits depend neither on the thread count nor on the other tokens.
#pragma once

#include <array>

#include "../kernels.h"

namespace metalq {

struct Projection {
  const FormatKernels* format = nullptr;
  PackedMatrix weight = {};
  const void* bias = nullptr;  // [rows], or null
};

constexpr int kMostProjections = 4;

// Products of x with matrices of one width, side by side. Unused projections have no rows.
struct LinearArgs {
  std::array<Projection, kMostProjections> projections;
  int64_t tokens;
  FloatType type;  // of everything but the matrices
  const void* x;   // [tokens, width]
  void* out;       // [tokens, outputs()]
  Norm norm = {};  // applied to x, if it has a weight
  // Makes the result gate(first product) * second product.
  std::optional<Activation> gate = std::nullopt;
  // Makes the result residual + scale * result.
  const void* residual = nullptr;  // like out
  float scale = 1;
  // Makes it residual_gate(result) * residual instead.
  std::optional<Activation> residual_gate = std::nullopt;

  int64_t width() const { return projections[0].weight.width; }
  int64_t outputs() const {
    int64_t rows = 0;
    for (const Projection& projection : projections) rows += projection.weight.rows;
    return gate ? rows / 2 : rows;
  }
};

void linear(const LinearArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_LINEAR_KERNELS

#include <algorithm>
#include <variant>
#include <vector>

#include "../float_tile.h"
#include "../gate.h"
#include "../norm.h"
#include "../parallel.h"
#include "../rounded_tile.h"

namespace metalq {

// The tiles that a call's matrices read: one for each form, so that x is rounded only once for it.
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
      const int64_t row_bytes = format->row_bytes(weight.width);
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
          const Floats other = load_floats(element(args_.residual, type, at), type, band.lanes);
          values = args_.residual_gate ? apply_gate(values, other, *args_.residual_gate)
                                       : other + args_.scale * values;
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

#endif  // METALQ_LINEAR_KERNELS

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"

namespace metalq {

// Gathers a call's arguments, and keeps any copies of them alive. Each step is false if its
// arguments do not fit the earlier ones.
class LinearCall {
 public:
  explicit LinearCall(const c10::IValue& x) : x_(x.toTensor()) {}

  bool add_projection(const c10::IValue& matrix, const c10::IValue& name, const c10::IValue& bias) {
    const at::Tensor& packed = matrix.toTensor();
    const FormatKernels* format = format_of(packed, name);
    if (!format || packed.dim() != 2 || !is_float_rows(x_)) return false;
    if (x_.size(-1) != width_of(packed, *format)) return false;
    if (!take_operand(bias, x_, {packed.size(0)}, biases_[count_])) return false;
    const PackedMatrix weight = weights_[count_].emplace(packed, *format).matrix();
    args_.projections[count_] = {format, weight, data_or_null(biases_[count_])};
    ++count_;
    return true;
  }

  // The weight, eps and one_plus.
  bool set_norm(Arguments norm) {
    if (!take_operand(norm[0], x_, {args_.width()}, norm_weight_)) return false;
    args_.norm = {data_or_null(norm_weight_), static_cast<float>(norm[1].toDouble()),
                  norm[2].toBool()};
    return true;
  }

  bool set_gate(const c10::IValue& activation) {
    args_.gate = activation_named(activation.toStringRef());
    return args_.gate && args_.projections[0].weight.rows == args_.projections[1].weight.rows;
  }

  bool set_residual(const c10::IValue& residual, const c10::IValue& scale) {
    at::DimVector shape(x_.sizes());
    shape.back() = args_.outputs();
    if (!take_operand(residual, x_, shape, residual_) || !residual_.defined()) return false;
    args_.residual = residual_.const_data_ptr();
    args_.scale = static_cast<float>(scale.toDouble());
    return true;
  }

  bool set_factor(const c10::IValue& factor, const c10::IValue& activation) {
    args_.residual_gate = activation_named(activation.toStringRef());
    return args_.residual_gate && set_residual(factor, 1.0);
  }

  at::Tensor run() {
    const auto tokens = x_.expect_contiguous();
    at::Tensor out = empty_rows(leading_sizes(x_), args_.outputs(), x_.scalar_type());
    args_.tokens = x_.numel() / args_.width();
    args_.type = *float_type(x_.scalar_type());
    args_.x = tokens->const_data_ptr();
    args_.out = out.mutable_data_ptr();
    linear(args_, torch_threads());
    return out;
  }

 private:
  const at::Tensor& x_;
  LinearArgs args_ = {};
  int count_ = 0;
  std::optional<PackedRows> weights_[kMostProjections];
  at::Tensor biases_[kMostProjections], norm_weight_, residual_;
};

// x, packed, format, bias
inline at::Tensor linear_op(Arguments arguments) {
  LinearCall call(arguments[0]);
  return call.add_projection(arguments[1], arguments[2], arguments[3]) ? call.run() : at::Tensor();
}

// x, three matrices each with its format, their biases, the norm
inline at::Tensor qkv_linear_op(Arguments arguments) {
  LinearCall call(arguments[0]);
  const bool fits = call.add_projection(arguments[1], arguments[2], arguments[7]) &&
                    call.add_projection(arguments[3], arguments[4], arguments[8]) &&
                    call.add_projection(arguments[5], arguments[6], arguments[9]) &&
                    call.set_norm(arguments.slice(10));
  return fits ? call.run() : at::Tensor();
}

// x, four matrices each with its format, their biases, the norm
inline at::Tensor four_linear_op(Arguments arguments) {
  LinearCall call(arguments[0]);
  bool fits = find_format(arguments[6].toStringRef()) == find_format(arguments[8].toStringRef());
  for (int i = 0; fits && i < 4; ++i) {
    fits = call.add_projection(arguments[1 + 2 * i], arguments[2 + 2 * i], arguments[9 + i]);
  }
  return fits && call.set_norm(arguments.slice(13)) ? call.run() : at::Tensor();
}

// x, two matrices each with its format, the activation, their biases, the norm
inline at::Tensor gated_linear_op(Arguments arguments) {
  LinearCall call(arguments[0]);
  const bool fits = call.add_projection(arguments[1], arguments[2], arguments[6]) &&
                    call.add_projection(arguments[3], arguments[4], arguments[7]) &&
                    call.set_gate(arguments[5]) && call.set_norm(arguments.slice(8));
  return fits ? call.run() : at::Tensor();
}

// x, packed, format, residual, bias, scale
inline at::Tensor residual_linear_op(Arguments arguments) {
  LinearCall call(arguments[0]);
  const bool fits = call.add_projection(arguments[1], arguments[2], arguments[4]) &&
                    call.set_residual(arguments[3], arguments[5]);
  return fits ? call.run() : at::Tensor();
}

// x, packed, format, factor, activation, bias
inline at::Tensor activated_linear_op(Arguments arguments) {
  LinearCall call(arguments[0]);
  const bool fits = call.add_projection(arguments[1], arguments[2], arguments[5]) &&
                    call.set_factor(arguments[3], arguments[4]);
  return fits ? call.run() : at::Tensor();
}

const Operator<linear_op> kLinear("linear");
const Operator<activated_linear_op> kActivatedLinear("_activated_linear");
const Operator<qkv_linear_op> kQkvLinear("qkv_linear");
const Operator<four_linear_op> kFourLinear("_four_linear");
const Operator<gated_linear_op> kGatedLinear("gated_linear");
const Operator<residual_linear_op> kResidualLinear("residual_linear");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
