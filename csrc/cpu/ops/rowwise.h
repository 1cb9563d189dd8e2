// The operators with no weights to decode: each turns a row of x into a row of the result.
#pragma once

#include "../kernels.h"

namespace metalq {

struct RmsNormArgs {
  StridedRows x;
  int64_t width;
  Norm norm;
  FloatType type;
  void* out;  // [x.count(), width]
};

void rms_norm(const RmsNormArgs& args, ThreadPool pool);

struct RotaryArgs {
  StridedRows x;    // [batch, heads, tokens] rows of `width`
  StridedRows cos;  // [batch or 1, tokens] rows of `rotated`
  StridedRows sin;  // alike
  int64_t width;
  int64_t rotated;  // positive, even, and at most `width`
  FloatType type;
  void* out;  // [x.count(), width]
};

void rotary(const RotaryArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_ROWWISE_KERNELS

#include "../float_io.h"
#include "../norm.h"
#include "../parallel.h"

namespace metalq {
namespace {

void rotate(const RotaryArgs& args, const void* x, const void* cos, const void* sin, void* out) {
  const FloatType type = args.type;
  const int64_t half = args.rotated / 2;
  for_each_vector(half, [&](int64_t low, int lanes) {
    const int64_t high = low + half;
    const auto at = [&](const void* row, int64_t i) {
      return load_floats(element(row, type, i), type, lanes);
    };
    const Floats first = at(x, low), second = at(x, high);
    store_floats(element(out, type, low), type, first * at(cos, low) - second * at(sin, low),
                 lanes);
    store_floats(element(out, type, high), type, second * at(cos, high) + first * at(sin, high),
                 lanes);
  });
  std::memcpy(element(out, type, args.rotated), element(x, type, args.rotated),
              (args.width - args.rotated) * size_of(type));
}

}  // namespace

void rms_norm(const RmsNormArgs& args, ThreadPool pool) {
  const FloatType type = args.type;
  if (args.width == 0) return;
  parallel_for(pool, args.x.count(), args.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      normalize(element(args.x.data, type, args.x.offset(row)), type, args.norm,
                element(args.out, type, row * args.width), type, args.width);
    }
  });
}

void rotary(const RotaryArgs& args, ThreadPool pool) {
  const FloatType type = args.type;
  const int64_t heads = args.x.sizes[1], tokens = args.x.sizes[2];
  parallel_for(pool, args.x.count(), args.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t token = row % tokens, head = row / tokens % heads, batch = row / tokens / heads;
      const auto angles = [&](const StridedRows& table) {
        const int64_t own_batch = table.sizes[0] == 1 ? 0 : batch;
        return element(table.data, type, own_batch * table.strides[0] + token * table.strides[1]);
      };
      const int64_t* strides = args.x.strides;
      const int64_t offset = batch * strides[0] + head * strides[1] + token * strides[2];
      rotate(args, element(args.x.data, type, offset), angles(args.cos), angles(args.sin),
             element(args.out, type, row * args.width));
    }
  });
}

}  // namespace metalq

#endif  // METALQ_ROWWISE_KERNELS

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"

namespace metalq {

// x, weight, eps, one_plus
inline at::Tensor rms_norm_op(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  at::Tensor weight;
  if (!is_float_rows(x) || !take_operand(arguments[1], x, {x.size(-1)}, weight)) return {};
  if (!weight.defined()) return {};

  const FloatRows rows(x);
  const Norm norm{weight.const_data_ptr(), static_cast<float>(arguments[2].toDouble()),
                  arguments[3].toBool()};
  at::Tensor out = at::detail::empty_cpu(x.sizes(), x.scalar_type());
  rms_norm({rows.rows(), x.size(-1), norm, *float_type(x.scalar_type()), out.mutable_data_ptr()},
           torch_threads());
  return out;
}

// x, cos, sin
inline at::Tensor rotary_op(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const at::Tensor& cos = arguments[1].toTensor();
  const at::Tensor& sin = arguments[2].toTensor();
  if (!is_float_rows(x) || x.dim() != 4 || !is_dense_cpu(cos) || cos.dim() != 3) return {};
  const int64_t batch = cos.size(0) == 1 ? 1 : x.size(0), rotated = cos.size(2);
  if (!goes_with(cos, x, {batch, x.size(2), rotated}) || !goes_with(sin, x, cos.sizes())) return {};
  if (rotated == 0 || rotated % 2 != 0 || rotated > x.size(3)) return {};

  const FloatRows rows(x), cosines(cos), sines(sin);
  at::Tensor out = at::detail::empty_cpu(x.sizes(), x.scalar_type());
  rotary({rows.rows(), cosines.rows(), sines.rows(), x.size(3), rotated,
          *float_type(x.scalar_type()), out.mutable_data_ptr()},
         torch_threads());
  return out;
}

const Operator<rms_norm_op> kRmsNorm("rms_norm");
const Operator<rotary_op> kRotary("rotary");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
