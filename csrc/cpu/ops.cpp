// Registers the CPU kernels with torch. The schemas and the wording of errors are in Python.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

#include <optional>

#include "../common/dispatch.h"
#include "kernels.h"

namespace metalq {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

// This is at::parallel_for as compiled into libtorch. The inline one would need OpenMP flags here,
// and with another compiler than torch's it would start a second pool of threads.
void torch_threads(int64_t count, int64_t grain, RangeBody body, void* context) {
  TORCH_CHECK(torch_parallel_for(0, count, grain, body, context) == AOTI_TORCH_SUCCESS,
              "a torch-metalq CPU kernel could not allocate its scratch memory");
}

std::optional<FloatType> float_type(at::ScalarType dtype) {
  if (dtype == at::kFloat) return FloatType::kFloat32;
  if (dtype == at::kHalf) return FloatType::kFloat16;
  if (dtype == at::kBFloat16) return FloatType::kBFloat16;
  return std::nullopt;
}

bool is_dense_cpu(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
         !tensor.is_nested();
}

// The named format, if `packed` holds rows of it.
const FormatKernels* format_of(const at::Tensor& packed, const c10::IValue& name) {
  const FormatKernels* format = find_format(name.toStringRef());
  const bool fits = format && is_dense_cpu(packed) && packed.scalar_type() == at::kByte &&
                    packed.dim() >= 1 && packed.size(-1) > 0 &&
                    packed.size(-1) % format->block_bytes == 0;
  return fits ? format : nullptr;
}

int64_t width_of(const at::Tensor& packed, const FormatKernels& format) {
  return packed.size(-1) / format.block_bytes * format.block_values;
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

at::Tensor empty_rows(at::IntArrayRef leading_sizes, int64_t width, at::ScalarType dtype) {
  at::DimVector sizes;
  for (const int64_t size : leading_sizes) sizes.push_back(size);
  sizes.push_back(width);
  return at::detail::empty_cpu(sizes, dtype);
}

at::IntArrayRef leading_sizes(const at::Tensor& tensor) {
  return tensor.sizes().slice(0, tensor.dim() - 1);
}

at::Tensor linear(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const at::Tensor& packed = arguments[1].toTensor();
  const FormatKernels* format = format_of(packed, arguments[2]);
  at::Tensor bias = arguments[3].isNone() ? at::Tensor() : arguments[3].toTensor();
  if (!format || packed.dim() != 2 || !is_dense_cpu(x)) return {};
  const auto type = float_type(x.scalar_type());
  const int64_t rows = packed.size(0), width = width_of(packed, *format);
  if (!type || x.dim() == 0 || x.size(-1) != width) return {};
  if (bias.defined()) {
    if (!is_dense_cpu(bias) || bias.scalar_type() != x.scalar_type()) return {};
    if (bias.dim() != 1 || bias.size(0) != rows) return {};
    bias = bias.contiguous();
  }

  const PackedRows weight(packed, *format);
  const auto tokens = x.expect_contiguous();
  at::Tensor out = empty_rows(leading_sizes(x), rows, x.scalar_type());
  format->linear({weight.matrix(), x.numel() / width, *type, tokens->const_data_ptr(),
                  bias.defined() ? bias.const_data_ptr() : nullptr, out.mutable_data_ptr()},
                 torch_threads);
  return out;
}

at::Tensor dequantize(Arguments arguments) {
  const at::Tensor& packed = arguments[0].toTensor();
  const FormatKernels* format = format_of(packed, arguments[1]);
  const at::ScalarType dtype = arguments[2].toScalarType();
  const auto type = float_type(dtype);
  if (!format || !type) return {};

  const PackedRows rows(packed, *format);
  const PackedMatrix weight = rows.matrix();
  at::Tensor out = empty_rows(leading_sizes(packed), weight.width, dtype);
  format->dequantize({weight, nullptr, weight.rows, *type, out.mutable_data_ptr()}, torch_threads);
  return out;
}

at::Tensor embedding(Arguments arguments) {
  const at::Tensor& ids = arguments[0].toTensor();
  const at::Tensor& packed = arguments[1].toTensor();
  const FormatKernels* format = format_of(packed, arguments[2]);
  const at::ScalarType dtype = arguments[3].toScalarType();
  const auto type = float_type(dtype);
  if (!format || packed.dim() != 2 || !type || !is_dense_cpu(ids)) return {};
  if (ids.scalar_type() != at::kLong && ids.scalar_type() != at::kInt) return {};

  const PackedRows rows(packed, *format);
  const PackedMatrix table = rows.matrix();
  const at::Tensor long_ids =
      (ids.scalar_type() == at::kLong ? ids : ids.to(at::kLong)).contiguous();
  const c10::ArrayRef<int64_t> row_ids(static_cast<const int64_t*>(long_ids.const_data_ptr()),
                                       ids.numel());
  for (const int64_t id : row_ids) {
    TORCH_CHECK_INDEX(id >= 0 && id < table.rows, "embedding id ", id,
                      " is out of range for a table of ", table.rows, " rows");
  }
  at::Tensor out = empty_rows(ids.sizes(), table.width, dtype);
  format->dequantize({table, row_ids.data(), ids.numel(), *type, out.mutable_data_ptr()},
                     torch_threads);
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(metalq, CPU, library) {
  library.impl("linear", torch::CppFunction::makeFromBoxedFunction<run_or_refuse<linear>>());
  library.impl("dequantize",
               torch::CppFunction::makeFromBoxedFunction<run_or_refuse<dequantize>>());
  library.impl("embedding", torch::CppFunction::makeFromBoxedFunction<run_or_refuse<embedding>>());
}

TORCH_LIBRARY_IMPL(metalq, AutogradCPU, library) {
  for (const char* op : {"linear", "dequantize", "embedding"}) {
    library.impl(op, torch::CppFunction::makeFromBoxedFunction<autograd_if_needed>());
  }
}

}  // namespace metalq
