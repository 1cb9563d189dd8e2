#include "gpu.h"

#include <signal.h>

#include <cstring>

#include "../../simulator/native/scheduler.h"
#include "device.h"

namespace fake_mps {
namespace {

const Kernel* running_kernel;

void report_stray_access(int) {
  breach(running_kernel->name + " touched memory outside its buffers");
}

const char* launch_watched(const Dispatch& dispatch, void** pointers, const uint64_t* lengths) {
  running_kernel = dispatch.kernel;
  struct sigaction watching = {}, before;
  watching.sa_handler = report_stray_access;
  sigaction(SIGSEGV, &watching, &before);
  const char* fault = metal_sim_launch(dispatch.kernel->library.c_str(), pointers, lengths,
                                       dispatch.bindings.size(), dispatch.groups.data(),
                                       dispatch.threads.data(), kMetalSimForward);
  sigaction(SIGSEGV, &before, nullptr);
  return fault;
}

void run(Dispatch& dispatch) {
  std::vector<void*> pointers;
  std::vector<uint64_t> lengths;
  for (auto& [memory, offset, inline_bytes] : dispatch.bindings) {
    if (!inline_bytes.empty()) {
      memory = std::make_shared<Memory>(inline_bytes.size());
      std::memcpy(memory->data(), inline_bytes.data(), inline_bytes.size());
    }
    pointers.push_back(memory ? memory->data() + offset : nullptr);
    lengths.push_back(memory ? memory->length() - offset : 0);
  }
  if (const char* fault = launch_watched(dispatch, pointers.data(), lengths.data())) {
    breach(dispatch.kernel->name + " faulted: " + fault);
  }
  for (size_t slot = 0; slot < dispatch.bindings.size(); ++slot) {
    const auto& memory = dispatch.bindings[slot].memory;
    if (memory && !memory->canaries_intact()) {
      breach(dispatch.kernel->name + " wrote outside buffer " + std::to_string(slot));
    }
  }
  dispatch.bindings.clear();
  ++fake_mps_counters.executions;
}

void run(const Poisoning& poisoning) {
  std::memset(poisoning.memory->data(), 0xFF, poisoning.memory->length());
}

void run(const std::function<void()>& copy) {
  copy();
}

}  // namespace

void execute(Command& command) {
  std::visit([](auto& step) { run(step); }, command);
}

}  // namespace fake_mps
