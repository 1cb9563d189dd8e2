// The ops on experts that are in an arena's slots. Each returns an undefined tensor to refuse its
// arguments.
#pragma once

#include "expert_ops.h"

namespace metalq {

// The named format, if `packed` holds a matrix of it in each slot and can be read in place.
inline const FormatKernels* arena_format_of(const at::Tensor& packed, const c10::IValue& name) {
  const FormatKernels* format = format_of(packed, name);
  const bool fits = format && packed.dim() == 3 && packed.size(0) >= 1 && packed.stride(2) == 1;
  return fits ? format : nullptr;
}

inline bool is_slot_table(const at::Tensor& slots) {
  return is_dense_cpu(slots) && slots.scalar_type() == at::kInt && slots.dim() == 1 &&
         slots.is_contiguous() && slots.size(0) >= 1 && slots.size(0) <= kMostExperts;
}

inline bool holds_entries(const at::Tensor& out,
                          const at::Tensor& ids,
                          int64_t width,
                          at::ScalarType dtype) {
  return is_dense_cpu(out) && out.scalar_type() == dtype && out.is_contiguous() &&
         out.sizes().equals({ids.size(0), ids.size(1), width});
}

inline Choices wave_choices_of(const at::Tensor& long_ids, const at::Tensor& slots, int64_t count) {
  Choices choices = choices_of(long_ids, slots.size(0));
  choices.slots = static_cast<const int32_t*>(slots.const_data_ptr());
  for (int64_t expert = 0; expert < choices.experts; ++expert) {
    const int64_t slot = choices.slots[expert];
    TORCH_CHECK_INDEX(slot >= -1 && slot < count, "slot ", slot, " of expert ", expert,
                      " is out of range for a buffer of ", count, " slots");
  }
  return choices;
}

inline at::Tensor grouped_wave_op(Arguments arguments) {
  const at::Tensor& out = arguments[0].toTensor();
  const at::Tensor& x = arguments[1].toTensor();
  const at::Tensor& ids = arguments[2].toTensor();
  const at::Tensor& slots = arguments[3].toTensor();
  const at::Tensor& packed = arguments[4].toTensor();
  const FormatKernels* format = arena_format_of(packed, arguments[5]);
  if (!format || !is_dense_cpu(x) || !are_ids(ids) || ids.dim() != 2) return {};
  const auto type = float_type(x.scalar_type());
  const int64_t tokens = ids.size(0), top_k = ids.size(1), width = width_of(packed, *format);
  const bool is_shared = x.sizes().equals({tokens, width});
  if (!type || !(is_shared || x.sizes().equals({tokens, top_k, width}))) return {};
  if (!is_slot_table(slots) || !holds_entries(out, ids, packed.size(1), x.scalar_type())) return {};
  at::Tensor bias;
  if (!take_operand(arguments[6], x, {slots.size(0), packed.size(1)}, bias)) return {};

  const PackedStack weight(packed, *format);
  const at::Tensor long_ids = dense_as(ids, at::kLong), rows = x.contiguous();
  grouped_linear(
      {wave_choices_of(long_ids, slots, packed.size(0)), weight.matrices(), *type,
       rows.const_data_ptr(), is_shared ? top_k : 1, data_or_null(bias), out.mutable_data_ptr()},
      torch_threads());
  return empty_rows({}, 0, x.scalar_type());
}

inline at::Tensor moe_wave_op(Arguments arguments) {
  const at::Tensor& results = arguments[0].toTensor();
  const at::Tensor& x = arguments[1].toTensor();
  const at::Tensor& ids = arguments[2].toTensor();
  const at::Tensor& slots = arguments[3].toTensor();
  const at::Tensor& gate_up = arguments[4].toTensor();
  const at::Tensor& down = arguments[6].toTensor();
  const FormatKernels* gate_up_format = arena_format_of(gate_up, arguments[5]);
  const FormatKernels* down_format = arena_format_of(down, arguments[7]);
  const auto activation = activation_named(arguments[8].toStringRef());
  if (!gate_up_format || !down_format || !activation) return {};
  if (!is_dense_cpu(x) || !are_ids(ids) || ids.dim() != 2 || !is_slot_table(slots)) return {};
  const auto type = float_type(x.scalar_type());
  const int64_t count = gate_up.size(0), hidden = width_of(gate_up, *gate_up_format);
  if (!type || !x.sizes().equals({ids.size(0), hidden}) ||
      !leading_sizes(down).equals({count, hidden}) ||
      gate_up.size(1) != 2 * width_of(down, *down_format) ||
      !holds_entries(results, ids, hidden, at::kFloat) || arguments[9].toInt() < ids.size(0)) {
    return {};
  }

  const PackedStack first(gate_up, *gate_up_format), second(down, *down_format);
  const at::Tensor long_ids = dense_as(ids, at::kLong), rows = x.contiguous();
  moe_entries({wave_choices_of(long_ids, slots, count), first.matrices(), second.matrices(),
               *activation, *type, rows.const_data_ptr(), nullptr, nullptr},
              static_cast<float*>(results.mutable_data_ptr()), torch_threads());
  return empty_rows({}, 0, x.scalar_type());
}

inline at::Tensor moe_combine_op(Arguments arguments) {
  const at::Tensor& results = arguments[0].toTensor();
  const at::Tensor& ids = arguments[1].toTensor();
  const at::Tensor& weights = arguments[2].toTensor();
  const int64_t experts = arguments[3].toInt();
  const at::ScalarType dtype = arguments[4].toScalarType();
  const auto type = float_type(dtype);
  if (!type || experts < 1 || experts > kMostExperts || !are_ids(ids) || ids.dim() != 2) return {};
  if (!is_float_rows(weights) || weights.sizes() != ids.sizes() || !is_float_rows(results) ||
      !holds_entries(results, ids, results.size(-1), at::kFloat)) {
    return {};
  }

  const at::Tensor long_ids = dense_as(ids, at::kLong);
  const at::Tensor float_weights = dense_as(weights, at::kFloat);
  const int64_t hidden = results.size(2);
  at::Tensor out = empty_rows(leading_sizes(ids), hidden, dtype);
  moe_combine({choices_of(long_ids, experts), static_cast<const float*>(results.const_data_ptr()),
               static_cast<const float*>(float_weights.const_data_ptr()), hidden, *type,
               out.mutable_data_ptr()},
              torch_threads());
  return out;
}

}  // namespace metalq
