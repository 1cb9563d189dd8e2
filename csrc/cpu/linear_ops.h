// The dense products. Each returns an undefined tensor to refuse its arguments.
#pragma once

#include "tensors.h"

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

}  // namespace metalq
