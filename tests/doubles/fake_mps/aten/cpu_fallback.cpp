// Every other ATen op waits for the stream, and runs on CPU tensors that lie over the buffers.
// Torch's own fallback copies instead, which would commit the whole of a big buffer.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <optional>
#include <unordered_map>
#include <vector>

#include "../metal/device.h"

namespace fake_mps {
namespace {

at::Tensor on_device(const at::Tensor& host) {
  return at::empty_like(host, host.options().device(c10::kMPS)).copy_(host);
}

// Translates one call's arguments to the CPU, and its results back.
class HostCall {
 public:
  c10::IValue to_host(const c10::IValue& value) {
    if (value.isDevice() && value.toDevice().is_mps()) return c10::Device(c10::kCPU);
    return map_tensors(value, [&](const at::Tensor& tensor) {
      has_cpu_operand_ |= tensor.is_cpu() && tensor.dim() > 0;
      return tensor.is_mps() ? alias(tensor) : tensor;
    });
  }

  c10::IValue to_device(const c10::IValue& value) const {
    return map_tensors(value, [&](const at::Tensor& result) {
      for (const Alias& known : aliases_) {
        if (known.host.is_same(result)) return known.device;
      }
      return on_device(result);
    });
  }

  bool has_cpu_operand() const { return has_cpu_operand_; }

  // An out= op may have resized an alias, and moved it to the heap in doing so.
  void adopt_new_shapes() const {
    for (const auto& [device, host] : aliases_) {
      if (host.sizes() == device.sizes() && host.strides() == device.strides()) continue;
      device.set_(device.storage(), device.storage_offset(), host.sizes(), host.strides());
      device.copy_(host);
    }
  }

 private:
  struct Alias {
    at::Tensor device, host;
  };

  template <typename Function>
  static c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
    if (value.isTensor() && value.toTensor().defined()) return function(value.toTensor());
    if (!value.isList()) return value;
    c10::impl::GenericList mapped(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
    return mapped;
  }

  // What is one tensor or one storage on the device stays so, for the CPU's overlap checks.
  at::Tensor alias(const at::Tensor& device) {
    for (const Alias& known : aliases_) {
      if (known.device.is_same(device)) return known.host;
    }
    c10::Storage& storage = storages_[device.storage().unsafeGetStorageImpl()];
    if (!storage) {
      void* buffer = device.storage().mutable_data();
      storage = c10::Storage(c10::Storage::use_byte_size_t(), device.storage().nbytes(),
                             c10::DataPtr(buffer ? contents_of(buffer) : nullptr, c10::kCPU),
                             c10::GetCPUAllocator(), /*resizable=*/true);
    }
    at::Tensor host = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), device.dtype());
    host.unsafeGetTensorImpl()->set_sizes_and_strides(device.sizes(), device.strides(),
                                                      device.storage_offset());
    host._set_conj(device.is_conj());
    host._set_neg(device.is_neg());
    aliases_.push_back({device, host});
    return host;
  }

  std::vector<Alias> aliases_;
  std::unordered_map<c10::StorageImpl*, c10::Storage> storages_;
  bool has_cpu_operand_ = false;
};

bool takes_cpu_tensors(const std::string& op) {
  return op == "aten::index" || op == "aten::_index_put_impl_";
}

// On a Mac too, since the host needs their results or their results' sizes.
bool makes_the_host_wait(const std::string& op) {
  return op == "aten::_local_scalar_dense" || op == "aten::equal" || op == "aten::nonzero" ||
         op == "aten::masked_select" || op == "aten::_unique2" || op == "aten::bincount";
}

void run_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK_NOT_IMPLEMENTED(schema.name().starts_with("aten::"), schema.name(),
                              " has no kernel for MPS");
  HostCall call;
  for (auto value = stack->end() - schema.arguments().size(); value != stack->end(); ++value) {
    *value = call.to_host(*value);
  }
  TORCH_CHECK(!call.has_cpu_operand() || takes_cpu_tensors(schema.name()), schema.name(),
              " was given tensors on both mps and cpu");
  ++fake_mps_counters.fallbacks;
  if (makes_the_host_wait(schema.name())) ++fake_mps_counters.host_waits;
  const StandingIn standing_in;
  commit_and_wait();
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  call.adopt_new_shapes();
  for (auto value = stack->end() - schema.returns().size(); value != stack->end(); ++value) {
    *value = call.to_device(*value);
  }
  leave_encoder_open();
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const bool is_plain = to.is_contiguous() && from.is_contiguous() && to.numel() > 0 &&
                        to.dtype() == from.dtype() && to.sizes() == from.sizes();
  if (non_blocking && from.is_cpu() && is_plain) {
    commit_copy(to.storage().mutable_data(), to.storage_offset() * to.itemsize(),
                from.const_data_ptr(), from.nbytes());
    return to;
  }
  std::optional<StandingIn> standing_in;
  if (non_blocking || to.device() == from.device()) standing_in.emplace();
  HostCall call;
  const at::Tensor host_to = call.to_host(to).toTensor();
  const at::Tensor host_from = call.to_host(from).toTensor();
  commit_and_wait();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  host_to.copy_(host_from);
  return to;
}

// Attention picks its kernel by device above autograd, so it moves to the CPU differentiably.
void attend_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  const StandingIn standing_in;
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    if (value->isTensor() && value->toTensor().defined()) *value = value->toTensor().cpu();
  }
  ++fake_mps_counters.fallbacks;
  op.callBoxed(stack);
  stack->back() = stack->back().toTensor().to(c10::kMPS);
  leave_encoder_open();
}

TORCH_LIBRARY_IMPL(aten, AutogradMPS, library) {
  library.impl("scaled_dot_product_attention",
               torch::CppFunction::makeFromBoxedFunction<&attend_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, MPS, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, MPS, library) {
  library.impl("copy_", TORCH_FN(copy));
  library.impl("scaled_dot_product_attention",
               torch::CppFunction::makeFromBoxedFunction<&attend_on_cpu>());
  // Their generic kernels look for a backend that this build of torch lacks.
  for (const char* name : {"convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

}  // namespace
}  // namespace fake_mps
