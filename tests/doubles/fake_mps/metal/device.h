// The fake device as plain C++, which is all that the ATen side sees of it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

namespace fake_mps {

// Reports a broken rule and aborts, as Metal does: an exception could be swallowed by a fallback.
[[noreturn]] void breach(const std::string& rule);

// In the order of the fields in probes.py.
struct Counters {
  std::atomic<int64_t> compiles, dispatches, executions, commits, waits, fallbacks, allocations,
      encoders, ended_encoders, host_waits, handlers, aborts;
};

// Python reads and writes these two in place.
extern "C" Counters fake_mps_counters;
extern "C" std::atomic<bool> fake_mps_kernels_off;

// A buffer is an id<MTLBuffer>. Once given back it can be taken again at once, even with work
// pending on it, since the next owner's work runs later.
void* take_buffer(size_t length);
void give_back_buffer(void* buffer);
void empty_buffer_pool();
size_t taken_bytes();
char* contents_of(void* buffer);

// Runs all that has been encoded.
void commit_and_wait();

// While one lives, this thread's waits are the fake's own: a Mac would only have encoded work.
struct StandingIn {
  StandingIn() { ++depth; }
  ~StandingIn() { --depth; }
  static inline thread_local int depth = 0;
};

void count_wait();

// A copy from the host that does not block. As before torch 2.13, it reads `source` only when it
// runs, and does not keep that memory alive.
void commit_copy(void* buffer, size_t offset, const void* source, size_t length);

// Torch's own kernels leave the stream's encoder open for the next op.
void leave_encoder_open();

}  // namespace fake_mps
