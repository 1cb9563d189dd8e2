// Repeats operator calls on the same tensors, without Python. See torch_metalq/_device/program.py.
//
// Python holds each instruction, and each program, as a capsule.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <cstring>
#include <utility>
#include <vector>

namespace metalq {

struct Instruction : torch::CustomClassHolder {
  // `stack` is empty before and after. It is passed in so that its memory is used again.
  virtual void run(c10::Stack& stack) const = 0;
};

using Instructions = std::vector<c10::intrusive_ptr<Instruction>>;

// What the dispatcher takes for a number that stands for a tensor, and promotes as a number.
inline at::Tensor wrapped_number(const at::Scalar& number) {
  at::Tensor tensor = at::detail::empty_cpu({}, number.type());
  tensor.fill_(number).unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

// From a value as Python gave it, with tuples for lists, to the type that the schema asks for.
inline c10::IValue as_type(const c10::IValue& value, const c10::TypePtr& type) {
  if (const auto optional = type->cast<c10::OptionalType>()) {
    return value.isNone() ? value : as_type(value, optional->getElementType());
  }
  if (const auto list = type->cast<c10::ListType>(); list && value.isTuple()) {
    c10::impl::GenericList items(list->getElementType());
    for (const c10::IValue& item : value.toTupleRef().elements()) {
      items.push_back(as_type(item, list->getElementType()));
    }
    return items;
  }
  const c10::TypeKind kind = type->kind();
  if (kind == c10::TypeKind::TensorType && value.isNone()) return at::Tensor();
  if (!value.isScalar()) return value;
  if (kind == c10::TypeKind::TensorType) return wrapped_number(value.toScalar());
  if (kind == c10::TypeKind::FloatType) return value.toScalar().toDouble();
  if (kind == c10::TypeKind::BoolType) return value.toScalar().toBool();
  return value;
}

inline bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.is_contiguous() &&
         !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor() &&
         !tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

// One call through the dispatcher, whose results are copied to their places.
class Call final : public Instruction {
 public:
  Call(c10::OperatorHandle op,
       c10::ArrayRef<c10::IValue> arguments,
       c10::ArrayRef<c10::IValue> places)
      : op_(std::move(op)) {
    const std::vector<c10::Argument>& declared = op_.schema().arguments();
    TORCH_CHECK(arguments.size() == declared.size(), name(), " takes ", declared.size(),
                " arguments, but was given ", arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      arguments_.push_back(as_type(arguments[i], declared[i].type()));
    }
    for (const c10::IValue& place : places) {
      places_.push_back(place.isNone() ? at::Tensor() : place.toTensor());
    }
  }

  void run(c10::Stack& stack) const override {
    stack.assign(arguments_.begin(), arguments_.end());
    op_.callBoxed(stack);
    size_t count = 0;
    deliver(stack, count);
    TORCH_CHECK(count == places_.size(), name(), " returns ", count, " tensors, but has ",
                places_.size(), " places");
    stack.clear();
  }

 private:
  std::string name() const { return c10::toString(op_.operator_name()); }

  void deliver(c10::ArrayRef<c10::IValue> values, size_t& count) const {
    for (const c10::IValue& value : values) {
      if (value.isList()) deliver(value.toListRef(), count);
      if (!value.isTensor() || !value.toTensor().defined()) continue;
      const size_t index = count++;
      if (index < places_.size() && places_[index].defined())
        copy(value.toTensor(), places_[index]);
    }
  }

  void copy(const at::Tensor& result, const at::Tensor& place) const {
    TORCH_CHECK(result.sizes() == place.sizes() && result.dtype() == place.dtype(), name(),
                " returns ", result.scalar_type(), " ", result.sizes(), ", but its place is ",
                place.scalar_type(), " ", place.sizes());
    if (result.numel() == 0) return;
    if (is_plain_memory(result) && is_plain_memory(place)) {
      // A result may be a view of an argument, and so of its own place.
      std::memmove(place.mutable_data_ptr(), result.const_data_ptr(), result.nbytes());
    } else {
      place.copy_(result);
    }
  }

  c10::OperatorHandle op_;
  c10::Stack arguments_;
  std::vector<at::Tensor> places_;
};

class Program final : public Instruction {
 public:
  explicit Program(Instructions instructions) : instructions_(std::move(instructions)) {}

  void run(c10::Stack& stack) const override {
    const c10::InferenceMode no_autograd;
    const at::AutoDispatchBelowADInplaceOrView no_versions;
    // The calls were recorded below autocast, and have their casts among them.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    for (const auto& instruction : instructions_) instruction->run(stack);
  }

 private:
  Instructions instructions_;
};

template <typename Kind, typename... Arguments>
c10::IValue make_capsule(Arguments&&... arguments) {
  return c10::IValue::make_capsule(
      c10::make_intrusive<Kind>(std::forward<Arguments>(arguments)...));
}

inline c10::intrusive_ptr<Instruction> instruction_in(const c10::IValue& capsule) {
  auto instruction = c10::dynamic_intrusive_pointer_cast<Instruction>(capsule.toCapsule());
  TORCH_CHECK(instruction, "this capsule holds no instruction");
  return instruction;
}

using BoxedFunction = c10::IValue (*)(c10::ArrayRef<c10::IValue> arguments);

template <BoxedFunction function>
void run_boxed(const c10::OperatorHandle& op, c10::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  c10::IValue result = function(torch::jit::last(*stack, count));
  torch::jit::drop(*stack, count);
  stack->push_back(std::move(result));
}

// Defines an op that returns one value. Only a boxed kernel can take or return a capsule.
template <BoxedFunction function>
void define_boxed(torch::Library& library, const char* schema) {
  library.def(schema,
              torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                              torch::CppFunction::makeFromBoxedFunction<run_boxed<function>>()));
}

inline c10::IValue make_call(c10::ArrayRef<c10::IValue> arguments) {
  return make_capsule<Call>(
      c10::Dispatcher::singleton().findSchemaOrThrow(arguments[0].toStringRef().c_str(),
                                                     arguments[1].toStringRef().c_str()),
      arguments[2].toTupleRef().elements(), arguments[3].toTupleRef().elements());
}

inline c10::IValue make_program(c10::ArrayRef<c10::IValue> arguments) {
  Instructions instructions;
  for (const c10::IValue& item : arguments[0].toListRef()) {
    instructions.push_back(instruction_in(item));
  }
  return make_capsule<Program>(std::move(instructions));
}

inline c10::IValue run_program(c10::ArrayRef<c10::IValue> arguments) {
  c10::Stack stack;
  instruction_in(arguments[0])->run(stack);
  return {};
}

// Private: a program writes to its tensors without telling autograd.
inline void define_program_ops(torch::Library& library) {
  define_boxed<make_call>(library,
                          "call(str name, str overload, Any arguments, Any places) -> Capsule");
  define_boxed<make_program>(library, "program(Capsule[] instructions) -> Capsule");
  define_boxed<run_program>(library, "run(Capsule program) -> NoneType");
}

}  // namespace metalq
