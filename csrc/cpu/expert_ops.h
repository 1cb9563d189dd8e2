// The ops on routed experts. Each returns an undefined tensor to refuse its arguments.
#pragma once

#include "tensors.h"

namespace metalq {

constexpr int64_t kMostExperts = 1024;

// The named format, if `packed` holds a matrix of it for each expert.
inline const FormatKernels* stack_format_of(const at::Tensor& packed, const c10::IValue& name) {
  const FormatKernels* format = format_of(packed, name);
  const bool fits =
      format && packed.dim() == 3 && packed.size(0) >= 1 && packed.size(0) <= kMostExperts;
  return fits ? format : nullptr;
}

// The experts' matrices, copied only if a row's own bytes are not adjacent.
class PackedStack {
 public:
  PackedStack(const at::Tensor& packed, const FormatKernels& format)
      : format_(format), stack_(packed.stride(2) == 1 ? packed : packed.contiguous()) {}

  ExpertMatrices matrices() const {
    const auto* data = static_cast<const uint8_t*>(stack_.const_data_ptr());
    return {&format_,
            {data, stack_.size(1), stack_.stride(1), width_of(stack_, format_)},
            stack_.stride(0)};
  }

 private:
  const FormatKernels& format_;
  at::Tensor stack_;
};

inline Choices choices_of(const at::Tensor& long_ids, int64_t experts) {
  return {static_cast<const int64_t*>(long_ids.const_data_ptr()), long_ids.size(0),
          long_ids.size(1), experts};
}

inline at::Tensor grouped_linear_op(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const at::Tensor& ids = arguments[1].toTensor();
  const at::Tensor& packed = arguments[2].toTensor();
  const FormatKernels* format = stack_format_of(packed, arguments[3]);
  if (!format || !is_dense_cpu(x) || !are_ids(ids) || ids.dim() != 2) return {};
  const auto type = float_type(x.scalar_type());
  const int64_t tokens = ids.size(0), top_k = ids.size(1), width = width_of(packed, *format);
  const bool is_shared = x.sizes().equals({tokens, width});
  if (!type || !(is_shared || x.sizes().equals({tokens, top_k, width}))) return {};
  at::Tensor bias;
  if (!take_operand(arguments[4], x, leading_sizes(packed), bias)) return {};

  const PackedStack weight(packed, *format);
  const at::Tensor long_ids = dense_as(ids, at::kLong), rows = x.contiguous();
  at::Tensor out = empty_rows(ids.sizes(), packed.size(1), x.scalar_type());
  grouped_linear(
      {choices_of(long_ids, packed.size(0)), weight.matrices(), *type, rows.const_data_ptr(),
       is_shared ? top_k : 1, data_or_null(bias), out.mutable_data_ptr()},
      torch_threads());
  return out;
}

inline at::Tensor moe_op(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const at::Tensor& ids = arguments[1].toTensor();
  const at::Tensor& weights = arguments[2].toTensor();
  const at::Tensor& gate_up = arguments[3].toTensor();
  const at::Tensor& down = arguments[5].toTensor();
  const FormatKernels* gate_up_format = stack_format_of(gate_up, arguments[4]);
  const FormatKernels* down_format = stack_format_of(down, arguments[6]);
  const auto activation = activation_named(arguments[7].toStringRef());
  if (!gate_up_format || !down_format || !activation) return {};
  if (!is_dense_cpu(x) || !is_dense_cpu(weights) || !are_ids(ids) || ids.dim() != 2) return {};
  const auto type = float_type(x.scalar_type());
  if (!type || !float_type(weights.scalar_type()) || weights.sizes() != ids.sizes()) return {};
  const int64_t experts = gate_up.size(0), hidden = width_of(gate_up, *gate_up_format);
  if (!x.sizes().equals({ids.size(0), hidden}) || !leading_sizes(down).equals({experts, hidden}) ||
      gate_up.size(1) != 2 * width_of(down, *down_format)) {
    return {};
  }

  const PackedStack first(gate_up, *gate_up_format), second(down, *down_format);
  const at::Tensor long_ids = dense_as(ids, at::kLong), rows = x.contiguous();
  const at::Tensor float_weights = dense_as(weights, at::kFloat);
  at::Tensor out = empty_rows(leading_sizes(x), hidden, x.scalar_type());
  moe({choices_of(long_ids, experts), first.matrices(), second.matrices(), *activation, *type,
       rows.const_data_ptr(), static_cast<const float*>(float_weights.const_data_ptr()),
       out.mutable_data_ptr()},
      torch_threads());
  return out;
}

}  // namespace metalq
