// The ops without packed weights. Each returns an undefined tensor to refuse its arguments.
#pragma once

#include "tensors.h"

namespace metalq {

// The rows of a float tensor, copied only if their own values are not adjacent.
class FloatRows {
 public:
  explicit FloatRows(const at::Tensor& tensor)
      : rows_(tensor.stride(-1) == 1 ? tensor : tensor.contiguous()) {}

  StridedRows rows() const {
    return {rows_.const_data_ptr(), rows_.sizes().data(), rows_.strides().data(), rows_.dim() - 1};
  }

 private:
  at::Tensor rows_;
};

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

}  // namespace metalq
