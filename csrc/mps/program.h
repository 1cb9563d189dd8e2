// Launches as instructions of a program. They are parsed once, and only encoded at each run.
#pragma once

#include <utility>
#include <vector>

#include "../common/program.h"
#include "bridge.h"

namespace metalq::mps {

// One operator's launches. Where they use scratch, a program has yet to say which buffer that is.
struct PlannedCall final : torch::CustomClassHolder {
  PlannedCall(const std::vector<at::Tensor>& given,
              c10::IntArrayRef scratch_offsets,
              std::vector<int64_t> text)
      : text(std::move(text)) {
    std::vector<Binding> bindings;
    for (const at::Tensor& tensor : given) {
      bindings.push_back(binding_of(tensor));
      storages.push_back(tensor.storage());
    }
    for (const int64_t offset : scratch_offsets) {
      bindings.push_back({this, static_cast<size_t>(offset)});
    }
    launches = parse(this->text, bindings);
  }

  bool is_scratch(const Binding& binding) const { return binding.buffer == this; }

  // The launches' parameters point into this.
  const std::vector<int64_t> text;
  // Not the tensors, which may be given other storages.
  std::vector<c10::Storage> storages;
  Launches launches;
};

// Successive operators' launches, which take one turn on the stream's queue.
class LaunchRun final : public Instruction {
 public:
  LaunchRun(c10::ArrayRef<c10::IValue> capsules, const c10::IValue& scratch) {
    Binding base{nullptr, 0};
    if (!scratch.isNone()) {
      base = binding_of(scratch.toTensor());
      scratch_ = scratch.toTensor().storage();
    }
    for (const c10::IValue& capsule : capsules) {
      calls_.push_back(c10::dynamic_intrusive_pointer_cast<PlannedCall>(capsule.toCapsule()));
      TORCH_CHECK(calls_.back(), "this capsule holds no launches");
      for (Launch launch : calls_.back()->launches) {
        for (Binding& binding : launch.bindings) {
          if (!calls_.back()->is_scratch(binding)) continue;
          TORCH_CHECK(base.buffer, "these launches need scratch, but were given none");
          binding = {base.buffer, base.offset + binding.offset};
        }
        launches_.push_back(std::move(launch));
      }
    }
  }

  void run(c10::Stack&) const override { encode(launches_); }

 private:
  // Encoded work may outlive these: its command buffer retains what it binds, and torch hands out a
  // freed buffer again only to work that comes later on the stream.
  std::vector<c10::intrusive_ptr<PlannedCall>> calls_;
  c10::Storage scratch_;
  std::vector<Launch> launches_;
};

inline c10::IValue make_planned_call(c10::ArrayRef<c10::IValue> arguments) {
  return make_capsule<PlannedCall>(arguments[0].toTensorVector(), arguments[1].toIntVector(),
                                   arguments[2].toIntVector());
}

inline c10::IValue make_launch_run(c10::ArrayRef<c10::IValue> arguments) {
  return make_capsule<LaunchRun>(arguments[0].toListRef(), arguments[1]);
}

inline void define_launch_ops(torch::Library& library) {
  define_boxed<make_planned_call>(
      library, "planned_call(Tensor[] given, int[] scratch_offsets, int[] text) -> Capsule");
  define_boxed<make_launch_run>(library,
                                "launch_run(Capsule[] planned_calls, Tensor? scratch) -> Capsule");
}

}  // namespace metalq::mps
