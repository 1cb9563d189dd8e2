// A product with an ordinary float weight, in float32 throughout. Each row and token has one vector
// of sums, so a token's bits depend on neither the thread count nor the rest of the batch.
#pragma once

#include "../kernels.h"

namespace metalq {

struct FloatLinearArgs {
  StridedRows x;
  FloatType x_type;    // also of the norm's weight, and of `normed`
  const void* weight;  // [rows, width]
  const void* bias;    // [rows], or null
  FloatType weight_type;
  int64_t rows;
  int64_t width;
  Norm norm;     // none if its weight is null
  void* normed;  // [x.count(), width], or null
  FloatType out_type;
  void* out;    // [x.count(), rows]
  float scale;  // of the product, before the bias
};

void float_linear(const FloatLinearArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_FLOAT_LINEAR_KERNELS

#include "../cache/lane_math.h"
#include "../float_io.h"
#include "../norm.h"
#include "../parallel.h"

namespace metalq {
namespace {

// The sums of this many rows and tokens stay in registers.
constexpr int kBlockRows = 4;
constexpr int kBlockTokens = simd::kRegisters / 8;

// The tokens in float32, each padded with zeros to whole vectors.
class Tokens {
 public:
  explicit Tokens(const FloatLinearArgs& args)
      : count(args.x.count()), vectors(divide_up(args.width, kLanes)), values_(count * vectors) {
    const FloatType type = args.x_type;
    Scratch<float> rounded(args.norm.weight && !args.normed ? args.width : 0);
    for (int64_t token = 0; token < count; ++token) {
      const void* x = element(args.x.data, type, args.x.offset(token));
      if (args.norm.weight) {
        void* normed =
            args.normed ? element(args.normed, type, token * args.width) : rounded.data();
        normalize(x, type, args.norm, normed, type, args.width);
        x = normed;
      }
      for_each_vector(args.width, [&](int64_t i, int lanes) {
        values_[token * vectors + i / kLanes] = load_floats(element(x, type, i), type, lanes);
      });
    }
  }

  const Floats* of(int64_t token) const { return values_.data() + token * vectors; }

  const int64_t count;
  const int64_t vectors;

 private:
  Scratch<Floats, 32768> values_;
};

// The last values of a row, from `offset` in the weight. A whole load and a mask are much quicker
// than a partial load, but must stay within the weight.
template <FloatType kType>
METALQ_INLINE Floats load_tail(const FloatLinearArgs& args, int64_t offset, int lanes) {
  const void* tail = element(args.weight, kType, offset);
  if (offset + kLanes > args.rows * args.width) return load_floats(tail, kType, lanes);
  return Floats(Ints(load_floats(tail, kType)) & (simd::lane_numbers() < lanes));
}

// Leaves the unreduced sums of row r and token t in out[t * kLanes + r].
template <FloatType kType, int kTokens>
METALQ_INLINE void multiply_block(const FloatLinearArgs& args,
                                  int64_t first_row,
                                  const Floats* x,
                                  int64_t x_stride,
                                  Floats* out) {
  const int64_t width = args.width, whole = width / kLanes;
  int64_t starts[kBlockRows];
  UNROLL for (int r = 0; r < kBlockRows; ++r)
    starts[r] = std::min(first_row + r, args.rows - 1) * width;

  Floats sums[kBlockRows][kTokens] = {};
  const auto accumulate = [&](int r, int64_t i, Floats weights) {
    UNROLL for (int t = 0; t < kTokens; ++t)
      sums[r][t] = simd::multiply_add(weights, x[t * x_stride + i], sums[r][t]);
  };
  // Hardware prefetchers start anew at each row, so the next block is fetched during this one.
  const uintptr_t block_bytes = kBlockRows * width * size_of(kType);
  for (int64_t i = 0; i < whole; ++i) {
    UNROLL for (int r = 0; r < kBlockRows; ++r) {
      const void* weights = element(args.weight, kType, starts[r] + i * kLanes);
      __builtin_prefetch(
          reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(weights) + block_bytes));
      accumulate(r, i, load_floats(weights, kType));
    }
  }
  if (const int lanes = width % kLanes) {
    UNROLL for (int r = 0; r < kBlockRows; ++r)
      accumulate(r, whole, load_tail<kType>(args, starts[r] + whole * kLanes, lanes));
  }
  UNROLL for (int r = 0; r < kBlockRows; ++r) {
    UNROLL for (int t = 0; t < kTokens; ++t)
      out[t * kLanes + r] = sums[r][t];
  }
}

// As many rows as a vector has lanes, so that their sums are reduced and stored together.
template <FloatType kType, int kTokens = kBlockTokens>
void multiply_panel(const FloatLinearArgs& args,
                    const Tokens& tokens,
                    int64_t first_row,
                    int64_t token = 0) {
  const int rows = std::min<int64_t>(kLanes, args.rows - first_row);
  const Floats bias =
      args.bias ? load_floats(element(args.bias, kType, first_row), kType, rows) : Floats{};
  for (; token + kTokens <= tokens.count; token += kTokens) {
    Floats sums[kTokens * kLanes];
    if (rows < kLanes) std::fill_n(sums, kTokens * kLanes, Floats{});
    NO_UNROLL for (int r = 0; r < rows; r += kBlockRows) {
      multiply_block<kType, kTokens>(args, first_row + r, tokens.of(token), tokens.vectors,
                                     sums + r);
    }
    NO_UNROLL for (int t = 0; t < kTokens; ++t) {
      void* out = element(args.out, args.out_type, (token + t) * args.rows + first_row);
      store_floats(out, args.out_type, kv::sum_of_each(sums + t * kLanes) * args.scale + bias,
                   rows);
    }
  }
  if constexpr (kTokens > 1) {
    if (token < tokens.count) multiply_panel<kType, kTokens / 2>(args, tokens, first_row, token);
  }
}

}  // namespace

void float_linear(const FloatLinearArgs& args, ThreadPool pool) {
  const Tokens tokens(args);
  const auto multiply =
      args.weight_type == FloatType::kFloat32   ? multiply_panel<FloatType::kFloat32>
      : args.weight_type == FloatType::kFloat16 ? multiply_panel<FloatType::kFloat16>
                                                : multiply_panel<FloatType::kBFloat16>;
  const int64_t row_cycles = (tokens.vectors + 2) * (tokens.count + 1);
  balanced_for(pool, args.rows, kLanes, row_cycles, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row += kLanes) multiply(args, tokens, row, 0);
  });
}

}  // namespace metalq

#endif  // METALQ_FLOAT_LINEAR_KERNELS

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"

namespace metalq {

// x, weight, dtype, bias, norm_weight, norm_eps, norm_one_plus, normed, scale
inline at::Tensor float_linear_op(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const at::Tensor& weight = arguments[1].toTensor();
  const at::ScalarType dtype = arguments[2].toScalarType();
  if (!is_float_rows(x) || !is_float_rows(weight) || !float_type(dtype)) return {};
  if (weight.dim() != 2 || weight.numel() == 0 || weight.size(1) != x.size(-1)) return {};
  const int64_t rows = weight.size(0), width = weight.size(1);
  at::Tensor bias, norm_weight;
  if (!take_operand(arguments[3], weight, {rows}, bias)) return {};
  if (!take_operand(arguments[4], x, {width}, norm_weight)) return {};
  void* normed = nullptr;
  if (!arguments[7].isNone()) {
    const at::Tensor& kept = arguments[7].toTensor();
    if (!norm_weight.defined() || !goes_with(kept, x, x.sizes()) || !kept.is_contiguous())
      return {};
    normed = kept.mutable_data_ptr();
  }

  const FloatRows tokens(x);
  const at::Tensor matrix = weight.contiguous();
  const Norm norm{data_or_null(norm_weight), static_cast<float>(arguments[5].toDouble()),
                  arguments[6].toBool()};
  at::Tensor out = empty_rows(leading_sizes(x), rows, dtype);
  float_linear(
      {tokens.rows(), *float_type(x.scalar_type()), matrix.const_data_ptr(), data_or_null(bias),
       *float_type(weight.scalar_type()), rows, width, norm, normed, *float_type(dtype),
       out.mutable_data_ptr(), static_cast<float>(arguments[8].toDouble())},
      torch_threads());
  return out;
}

const Operator<float_linear_op> kFloatLinear("_float_linear");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
