// How a native backend shares an op with its Python kernels. Nothing here knows an op or a device.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace metalq {

inline bool needs_gradient(const c10::IValue& argument) {
  if (argument.isList()) {
    const auto items = argument.toListRef();
    return std::any_of(items.begin(), items.end(), needs_gradient);
  }
  if (!argument.isTensor()) return false;
  const at::Tensor& tensor = argument.toTensor();
  if (!tensor.defined()) return false;
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) ||
         tensor._fw_grad(/*level=*/0).defined();
}

// A kernel for a device's autograd key. Entering Python costs more than a small mat-vec, so the
// op's Autograd kernel runs only when there is a gradient to record.
inline void autograd_if_needed(const c10::OperatorHandle& op,
                               c10::DispatchKeySet keys,
                               c10::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (std::any_of(arguments.begin(), arguments.end(), needs_gradient) &&
      op.hasKernelForDispatchKey(c10::DispatchKey::Autograd)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// Hands arguments that a native kernel cannot take to the op's Python kernel, whose checks word the
// error. If those checks pass, that kernel dispatches back here, and the second visit ends it.
inline void refuse_arguments(const c10::OperatorHandle& op, c10::Stack* stack) {
  constexpr auto kPythonKernel = c10::DispatchKey::CompositeExplicitAutograd;
  static thread_local bool refusing = false;
  TORCH_CHECK(!refusing && op.hasKernelForDispatchKey(kPythonKernel), op.operator_name().name,
              ": the native kernel does not support these arguments");
  refusing = true;
  const auto reset = c10::make_scope_exit([] { refusing = false; });
  op.callBoxedForDispatchKey(kPythonKernel, *stack);
}

// Returns the op's result, or an undefined tensor to refuse the arguments.
using NativeKernel = at::Tensor (*)(c10::ArrayRef<c10::IValue> arguments);

// Calls from Python arrive boxed, so a boxed kernel is the shortest way in.
template <NativeKernel kernel>
void run_or_refuse(const c10::OperatorHandle& op, c10::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  at::Tensor result = kernel(torch::jit::last(*stack, count));
  if (!result.defined()) return refuse_arguments(op, stack);
  torch::jit::drop(*stack, count);
  stack->emplace_back(std::move(result));
}

}  // namespace metalq
