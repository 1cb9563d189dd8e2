// The extension's face to PyTorch: private ops for the Python runtime, and an MPS kernel for any op
// that lets a repeated call skip Python.
//
// The first call with given shapes goes to the op's Python kernel, which checks, plans and
// launches. If that launch took the op's own tensors and some new ones, and the first new one was
// returned, it is remembered. Plans depend on nothing but what `signature_of` reads, so it can be
// replayed.
#include <ATen/ops/empty.h>
#include <c10/util/bit_cast.h>
#include <torch/library.h>

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "../common/dispatch.h"
#include "bridge.h"
#include "program.h"

namespace metalq::mps {
namespace {

// The widest load in the shaders. A plan depends on an offset only modulo this.
constexpr int64_t kAlignment = 16;
// Each prompt length brings new shapes, so the memory of them must be bounded.
constexpr size_t kMostReplays = 4096;

using Tensors = c10::SmallVector<at::Tensor, 8>;

struct Replay {
  std::vector<std::pair<std::vector<int64_t>, at::ScalarType>> allocations;
  std::vector<int64_t> text;
};

std::mutex replays_mutex;
std::unordered_map<std::string, std::shared_ptr<const Replay>> replays;

struct Recording {
  const Tensors& inputs;
  int launches = 0;
  Replay replay = {};
  at::Tensor result = {};
};

thread_local Recording* recording = nullptr;

void encode_on(c10::ArrayRef<at::Tensor> operands, c10::IntArrayRef text) {
  c10::SmallVector<Binding, 8> bindings;
  for (const at::Tensor& operand : operands) bindings.push_back(binding_of(operand));
  encode(parse(text, bindings));
}

void append(std::string& signature, c10::IntArrayRef numbers) {
  signature.append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t));
}

// Also collects the tensors. Nothing, if some argument is of a kind that is not read here.
std::optional<std::string> signature_of(const c10::OperatorHandle& op,
                                        c10::ArrayRef<c10::IValue> arguments,
                                        Tensors& tensors) {
  std::string signature;
  signature.reserve(256);
  append(signature, reinterpret_cast<int64_t>(&op.schema()));
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      const at::Tensor& tensor = argument.toTensor();
      if (!tensor.defined() || !tensor.is_mps()) return std::nullopt;
      append(signature, {'t', static_cast<int64_t>(tensor.scalar_type()), tensor.dim(),
                         tensor.storage_offset() * tensor.element_size() % kAlignment});
      append(signature, tensor.sizes());
      append(signature, tensor.strides());
      tensors.push_back(tensor);
    } else if (argument.isString()) {
      append(signature, {'s', static_cast<int64_t>(argument.toStringRef().size())});
      signature += argument.toStringRef();
    } else if (argument.isInt()) {
      append(signature, {'i', argument.toInt()});
    } else if (argument.isBool()) {
      append(signature, {'b', argument.toBool()});
    } else if (argument.isDouble()) {
      append(signature, {'d', c10::bit_cast<int64_t>(argument.toDouble())});
    } else if (argument.isNone()) {
      append(signature, 'n');
    } else {
      return std::nullopt;
    }
  }
  return signature;
}

std::shared_ptr<const Replay> find_replay(const std::string& signature) {
  const std::lock_guard<std::mutex> lock(replays_mutex);
  const auto found = replays.find(signature);
  return found == replays.end() ? nullptr : found->second;
}

void replay_or_plan(const c10::OperatorHandle& op, c10::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  Tensors operands;
  auto signature = signature_of(op, torch::jit::last(*stack, count), operands);

  if (const auto replay = signature ? find_replay(*signature) : nullptr) {
    const size_t result = operands.size();
    for (const auto& [shape, dtype] : replay->allocations) {
      operands.push_back(at::empty(shape, operands[0].options().dtype(dtype)));
    }
    encode_on(operands, replay->text);
    torch::jit::drop(*stack, count);
    stack->emplace_back(std::move(operands[result]));
    return;
  }

  Recording made{operands};
  Recording* outer = std::exchange(recording, &made);
  const auto restore = c10::make_scope_exit([outer] { recording = outer; });
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  if (signature && made.launches == 1 && op.schema().returns().size() == 1 &&
      stack->back().isTensor() && stack->back().toTensor().is_same(made.result)) {
    const std::lock_guard<std::mutex> lock(replays_mutex);
    if (replays.size() >= kMostReplays) replays.clear();
    replays[std::move(*signature)] = std::make_shared<const Replay>(std::move(made.replay));
  }
}

// The first `input_count` operands are the op's tensors, or copies of them; the rest are new.
void launch(const std::vector<at::Tensor>& operands,
            int64_t input_count,
            const std::vector<int64_t>& text) {
  encode_on(operands, text);
  const size_t inputs = input_count;
  if (!recording || inputs != recording->inputs.size() || inputs >= operands.size()) return;
  for (size_t i = 0; i < inputs; ++i) {
    if (!operands[i].is_same(recording->inputs[i])) return;
  }
  ++recording->launches;
  recording->result = operands[inputs];
  recording->replay.text = text;
  for (size_t i = inputs; i < operands.size(); ++i) {
    recording->replay.allocations.emplace_back(operands[i].sizes().vec(),
                                               operands[i].scalar_type());
  }
}

void forget_replays() {
  const std::lock_guard<std::mutex> lock(replays_mutex);
  replays.clear();
}

// Becomes the MPS kernel of every op in the namespace. Only the first call counts.
void serve(const std::string& space) {
  static std::once_flag once;
  std::call_once(once, [&] {
    // Never destroyed, since that would take the kernels away again.
    auto* device = new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::MPS, "", 0);
    auto* autograd =
        new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::AutogradMPS, "", 0);
    for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
      if (op.getNamespace() != space) continue;
      const std::string name = c10::toString(op);
      device->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&replay_or_plan>());
      autograd->impl(name.c_str(),
                     torch::CppFunction::makeFromBoxedFunction<&autograd_if_needed>());
    }
  });
}

}  // namespace

// Private: `launch` writes to its operands without telling autograd.
TORCH_LIBRARY(_metalq_bridge, library) {
  const auto define = [&](const char* schema, auto function) {
    library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
  };
  define("compile(str source, str name, int threads, bool metal_4=False) -> int", &compile);
  define("launch(Tensor[] operands, int input_count, int[] text) -> ()", &launch);
  define("watch_work() -> int", &watch_work);
  define("confirm_work(int? last=None) -> int", &confirm_work);
  define("serve(str space) -> ()", &serve);
  define("forget_replays() -> ()", &forget_replays);
  define("set_commit_interval(int launches) -> ()", &set_commit_interval);
  define("device_name() -> str", &device_name);
  define_program_ops(library);
  define_launch_ops(library);
}

}  // namespace metalq::mps
