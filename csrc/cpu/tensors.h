// What the torch part of a file in ops/ needs: to register, and to turn tensors into arguments.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

#include <optional>
#include <vector>

#include "../common/dispatch.h"
#include "kernels.h"

namespace metalq {

using Arguments = c10::ArrayRef<c10::IValue>;

struct PendingKernel {
  const char* op;
  torch::CppFunction (*make)();
};

inline std::vector<PendingKernel>& pending_kernels() {
  static std::vector<PendingKernel> kernels;
  return kernels;
}

// Defining one makes `kernel` the CPU's for that op of `metalq`, once the library is started. It
// gets the schema's arguments, and returns an undefined tensor to refuse them.
template <NativeKernel kernel>
struct Operator {
  explicit Operator(const char* op) {
    pending_kernels().push_back(
        {op, [] { return torch::CppFunction::makeFromBoxedFunction<run_or_refuse<kernel>>(); }});
  }
};

// This is at::parallel_for as compiled into libtorch. The inline one would need OpenMP flags here,
// and with another compiler than torch's it would start a second pool of threads.
inline void run_on_torch_threads(int64_t count, int64_t grain, RangeBody body, void* context) {
  TORCH_CHECK(torch_parallel_for(0, count, grain, body, context) == AOTI_TORCH_SUCCESS,
              "a torch-metalq CPU kernel could not allocate its scratch memory");
}

inline ThreadPool torch_threads() {
  return {run_on_torch_threads, at::get_num_threads()};
}

inline std::optional<FloatType> float_type(at::ScalarType dtype) {
  if (dtype == at::kFloat) return FloatType::kFloat32;
  if (dtype == at::kHalf) return FloatType::kFloat16;
  if (dtype == at::kBFloat16) return FloatType::kBFloat16;
  return std::nullopt;
}

inline bool is_dense_cpu(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
         !tensor.is_nested();
}

inline bool is_float_rows(const at::Tensor& tensor) {
  return is_dense_cpu(tensor) && float_type(tensor.scalar_type()) && tensor.dim() >= 1;
}

inline bool is_array(const at::Tensor& tensor, at::ScalarType dtype, at::IntArrayRef shape) {
  return is_dense_cpu(tensor) && tensor.scalar_type() == dtype && tensor.sizes() == shape;
}

// The named format, if `packed` holds rows of it.
inline const FormatKernels* format_of(const at::Tensor& packed, const c10::IValue& name) {
  const FormatKernels* format = find_format(name.toStringRef());
  const bool fits = format && is_dense_cpu(packed) && packed.scalar_type() == at::kByte &&
                    packed.dim() >= 1 && packed.size(-1) > format->tail_bytes &&
                    (packed.size(-1) - format->tail_bytes) % format->block_bytes == 0;
  return fits ? format : nullptr;
}

inline int64_t width_of(const at::Tensor& packed, const FormatKernels& format) {
  return (packed.size(-1) - format.tail_bytes) / format.block_bytes * format.block_values;
}

// The rows of a packed tensor, copied only if their own bytes are not adjacent.
class PackedRows {
 public:
  PackedRows(const at::Tensor& packed, const FormatKernels& format)
      : width_(width_of(packed, format)),
        rows_(packed.dim() == 2 ? packed : packed.reshape({-1, packed.size(-1)})) {
    if (rows_.stride(1) != 1) rows_ = rows_.contiguous();
  }

  PackedMatrix matrix() const {
    return {static_cast<const uint8_t*>(rows_.const_data_ptr()), rows_.size(0), rows_.stride(0),
            width_};
  }

 private:
  int64_t width_;
  at::Tensor rows_;
};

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

inline at::Tensor empty_rows(at::IntArrayRef leading_sizes, int64_t width, at::ScalarType dtype) {
  at::DimVector sizes;
  for (const int64_t size : leading_sizes) sizes.push_back(size);
  sizes.push_back(width);
  return at::detail::empty_cpu(sizes, dtype);
}

inline at::IntArrayRef leading_sizes(const at::Tensor& tensor) {
  return tensor.sizes().slice(0, tensor.dim() - 1);
}

inline bool are_ids(const at::Tensor& ids) {
  return is_dense_cpu(ids) && (ids.scalar_type() == at::kLong || ids.scalar_type() == at::kInt);
}

inline at::Tensor dense_as(const at::Tensor& tensor, at::ScalarType dtype) {
  return (tensor.scalar_type() == dtype ? tensor : tensor.to(dtype)).contiguous();
}

// Whether `tensor` has x's dtype and this shape.
inline bool goes_with(const at::Tensor& tensor, const at::Tensor& x, at::IntArrayRef shape) {
  return is_dense_cpu(tensor) && tensor.scalar_type() == x.scalar_type() && tensor.sizes() == shape;
}

inline const void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}

// Makes an optional operand, such as a bias, dense. False if it does not go with x.
inline bool take_operand(const c10::IValue& argument,
                         const at::Tensor& x,
                         at::IntArrayRef shape,
                         at::Tensor& operand) {
  if (argument.isNone() || !argument.toTensor().defined()) return true;
  if (!goes_with(argument.toTensor(), x, shape)) return false;
  operand = argument.toTensor().contiguous();
  return true;
}

}  // namespace metalq
