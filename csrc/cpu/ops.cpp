// Registers the CPU kernels with torch. The schemas and the wording of errors are in Python.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS

#include <torch/library.h>

#include "../common/dispatch.h"
#include "cache_ops.h"
#include "expert_ops.h"
#include "linear_ops.h"
#include "row_ops.h"
#include "tensors.h"
#include "wave_ops.h"

namespace metalq {
namespace {

at::Tensor dequantize(Arguments arguments) {
  const at::Tensor& packed = arguments[0].toTensor();
  const FormatKernels* format = format_of(packed, arguments[1]);
  const at::ScalarType dtype = arguments[2].toScalarType();
  const auto type = float_type(dtype);
  if (!format || !type) return {};

  const PackedRows rows(packed, *format);
  const PackedMatrix weight = rows.matrix();
  at::Tensor out = empty_rows(leading_sizes(packed), weight.width, dtype);
  format->dequantize({weight, nullptr, weight.rows, *type, out.mutable_data_ptr()},
                     torch_threads());
  return out;
}

at::Tensor embedding(Arguments arguments) {
  const at::Tensor& ids = arguments[0].toTensor();
  const at::Tensor& packed = arguments[1].toTensor();
  const FormatKernels* format = format_of(packed, arguments[2]);
  const at::ScalarType dtype = arguments[3].toScalarType();
  const auto type = float_type(dtype);
  if (!format || packed.dim() != 2 || !type || !are_ids(ids)) return {};

  const PackedRows rows(packed, *format);
  const PackedMatrix table = rows.matrix();
  const at::Tensor long_ids = dense_as(ids, at::kLong);
  const c10::ArrayRef<int64_t> row_ids(static_cast<const int64_t*>(long_ids.const_data_ptr()),
                                       ids.numel());
  for (const int64_t id : row_ids) {
    TORCH_CHECK_INDEX(id >= 0 && id < table.rows, "embedding id ", id,
                      " is out of range for a table of ", table.rows, " rows");
  }
  at::Tensor out = empty_rows(ids.sizes(), table.width, dtype);
  format->dequantize({table, row_ids.data(), ids.numel(), *type, out.mutable_data_ptr()},
                     torch_threads());
  return out;
}

template <NativeKernel kernel>
void register_kernel(const char* op, torch::Library& cpu, torch::Library& autograd) {
  cpu.impl(op, torch::CppFunction::makeFromBoxedFunction<run_or_refuse<kernel>>());
  autograd.impl(op, torch::CppFunction::makeFromBoxedFunction<autograd_if_needed>());
}

void register_kernels() {
  static auto cpu = MAKE_TORCH_LIBRARY_IMPL(metalq, CPU);
  static auto autograd = MAKE_TORCH_LIBRARY_IMPL(metalq, AutogradCPU);
  register_kernel<linear_op>("linear", cpu, autograd);
  register_kernel<qkv_linear_op>("qkv_linear", cpu, autograd);
  register_kernel<gated_linear_op>("gated_linear", cpu, autograd);
  register_kernel<residual_linear_op>("residual_linear", cpu, autograd);
  register_kernel<rms_norm_op>("rms_norm", cpu, autograd);
  register_kernel<rotary_op>("rotary", cpu, autograd);
  register_kernel<dequantize>("dequantize", cpu, autograd);
  register_kernel<embedding>("embedding", cpu, autograd);
  register_kernel<grouped_linear_op>("grouped_linear", cpu, autograd);
  register_kernel<moe_op>("moe", cpu, autograd);
  register_kernel<grouped_wave_op>("_grouped_wave", cpu, autograd);
  register_kernel<moe_wave_op>("_moe_wave", cpu, autograd);
  register_kernel<moe_combine_op>("_moe_combine", cpu, autograd);
  register_kernel<kv_append_op>("_kv_append", cpu, autograd);
  register_kernel<kv_attention_op>("_kv_attention", cpu, autograd);
  register_kernel<kv_read_op>("_kv_read", cpu, autograd);
}

}  // namespace

// Loading the library registers nothing, so no thread can reach a kernel before its codebook is
// set. Returns null, or what went wrong. It is not called again once it has succeeded.
extern "C" __attribute__((visibility("default"))) const char* metalq_start_cpu_kernels(
    const Codebook* codebooks, int64_t count) {
  static std::string problem;
  try {
    const FormatKernels* refused = set_codebooks(codebooks, count);
    if (!refused) {
      register_kernels();
      return nullptr;
    }
    problem = "the codebook of " + std::string(refused->name) + " is missing or does not fit it";
  } catch (const std::exception& error) {
    problem = error.what();
  }
  return problem.c_str();
}

}  // namespace metalq
