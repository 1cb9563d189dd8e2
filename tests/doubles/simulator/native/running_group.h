// The threadgroup that is running: its memory, and which barriers its threads have passed.
// The scheduler writes this, and the sanitized driver reads it to judge each memory access.
#pragma once

#include <cstdint>
#include <string>

#include "kernel_abi.h"

namespace metal_sim {

constexpr unsigned kMaxThreads = 256;
constexpr Word kMaxThreadgroupBytes = 32 << 10;
constexpr unsigned kMaxThreadgroupArrays = 64;

// Each array lies in the middle of a slot of its own, so an overrun does not land in another.
constexpr Word kArraySlotBytes = 256 << 10;

struct ThreadgroupArray {
  Word address = 0;  // Zero until a thread reaches the declaration.
  Word bytes = 0;
};

struct RunningGroup {
  const Position* thread = nullptr;  // Null between launches.

  // The clock ticks at each barrier that orders threadgroup memory. A fence is the time of the
  // latest such barrier; a new threadgroup starts with one.
  uint64_t clock = 0;
  uint64_t group_fence = 0;
  uint64_t simdgroup_fence[kMaxThreads / kLanes] = {};

  ThreadgroupArray arrays[kMaxThreadgroupArrays];
};

extern RunningGroup running;
extern unsigned char array_slots[kMaxThreadgroupArrays][kArraySlotBytes];

// For example "thread 33 of threadgroup (2, 0, 0)".
std::string describe_running_thread();

}  // namespace metal_sim
