// Encoded work, which runs in order and as late as a real GPU may: when the host waits for it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "memory.h"

namespace fake_mps {

struct Kernel {
  std::string name;
  std::string library;  // The path of the simulator's build.
  uint32_t declared_slots;
  uint64_t most_threads;
};

// Either a buffer, which the work keeps alive, or a copy of inline bytes.
struct Binding {
  std::shared_ptr<Memory> memory;
  size_t offset = 0;
  std::vector<char> inline_bytes;
};

struct Dispatch {
  const Kernel* kernel;
  std::vector<Binding> bindings;
  std::array<uint32_t, 3> groups, threads;
};

struct Poisoning {
  std::shared_ptr<Memory> memory;
};

using Command = std::variant<Dispatch, Poisoning, std::function<void()>>;

// These belong on the queue.
void enqueue(Command command);
void execute(Command& command);

}  // namespace fake_mps
