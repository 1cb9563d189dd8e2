// A norm, the sum with the residual, and the norms on either side, as in _ops/norm_sum.py.
#pragma once

#include "../kernels.h"

namespace metalq {

// Rows are adjacent, and everything has one type.
struct NormSumArgs {
  FloatType type;
  int64_t rows;
  int64_t width;
  const void* x;
  Norm norm;
  const void* residual;
  const void* scale;  // one value, or null
  Norm x_norm;
  const void* other;  // or null, and then neither it nor x has a norm of its own
  Norm other_norm;
  Norm next_norm;
  void* normed;  // or null
  void* out;
};

void norm_sum(const NormSumArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_NORM_SUM_KERNELS

#include "../float_io.h"
#include "../norm.h"
#include "../parallel.h"

namespace metalq {

void norm_sum(const NormSumArgs& args, ThreadPool pool) {
  constexpr FloatType kFloat = FloatType::kFloat32;
  const FloatType type = args.type;
  const int64_t width = args.width;
  const float scale = args.scale ? load_floats(args.scale, type, 1)[0] : 1;
  parallel_for(pool, args.rows, 2 * width, [&](int64_t begin, int64_t end) {
    Scratch<float> terms(width), others(args.other ? width : 0);
    for (int64_t start = begin * width; start < end * width; start += width) {
      const void* x = element(args.x, type, start);
      void* out = element(args.out, type, start);
      // Of `terms` and a row of any type.
      const auto store_sum = [&](const void* row, FloatType row_type, float factor) {
        for_each_vector(width, [&](int64_t i, int lanes) {
          const Floats sum = load_floats(terms.data() + i, kFloat, lanes) +
                             load_floats(element(row, row_type, i), row_type, lanes);
          store_floats(element(out, type, i), type, sum * factor, lanes);
        });
      };
      if (args.other) {
        normalize(x, type, args.x_norm, terms.data(), kFloat, width);
        normalize(element(args.other, type, start), type, args.other_norm, others.data(), kFloat,
                  width);
        store_sum(others.data(), kFloat, 1);
        x = out;
      }
      normalize(x, type, args.norm, terms.data(), kFloat, width);
      store_sum(element(args.residual, type, start), type, scale);
      if (args.normed) {
        normalize(out, type, args.next_norm, element(args.normed, type, start), type, width);
      }
    }
  });
}

}  // namespace metalq

#endif  // METALQ_NORM_SUM_KERNELS

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"

namespace metalq {

// x, weight, residual, eps, one_plus, scale, x_weight, other, other_weight, next_weight, normed
inline at::Tensor norm_sum_op(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  if (!is_float_rows(x) || x.size(-1) == 0) return {};
  const int64_t width = x.size(-1);
  at::Tensor weight, residual, scale, x_weight, other, other_weight, next_weight, normed;
  const bool fits = take_operand(arguments[1], x, {width}, weight) &&
                    take_operand(arguments[2], x, x.sizes(), residual) &&
                    take_operand(arguments[5], x, {1}, scale) &&
                    take_operand(arguments[6], x, {width}, x_weight) &&
                    take_operand(arguments[7], x, x.sizes(), other) &&
                    take_operand(arguments[8], x, {width}, other_weight) &&
                    take_operand(arguments[9], x, {width}, next_weight) &&
                    take_operand(arguments[10], x, x.sizes(), normed);
  if (!fits || !weight.defined() || !residual.defined()) return {};
  if (other.defined() != x_weight.defined() || other.defined() != other_weight.defined()) return {};
  if (normed.defined() != next_weight.defined()) return {};
  if (normed.defined() && !arguments[10].toTensor().is_contiguous()) return {};

  const auto norm = [&](const at::Tensor& gain) {
    return Norm{data_or_null(gain), static_cast<float>(arguments[3].toDouble()),
                arguments[4].toBool()};
  };
  const at::Tensor rows = x.contiguous();
  at::Tensor out = at::detail::empty_cpu(x.sizes(), x.scalar_type());
  norm_sum({*float_type(x.scalar_type()), x.numel() / width, width, rows.const_data_ptr(),
            norm(weight), residual.const_data_ptr(), data_or_null(scale), norm(x_weight),
            data_or_null(other), norm(other_weight), norm(next_weight),
            normed.defined() ? normed.mutable_data_ptr() : nullptr, out.mutable_data_ptr()},
           torch_threads());
  return out;
}

const Operator<norm_sum_op> kNormSum("_norm_sum");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
