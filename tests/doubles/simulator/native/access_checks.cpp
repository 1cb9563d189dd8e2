// Kernels are compiled so that ASan's instrumentation calls the functions at the end of this file.
// They pass each access on to ASan, after the checks that it cannot make: races in threadgroup
// memory, and bounds that do not fall on a multiple of 8.
#include "access_checks.h"

#include <sanitizer/asan_interface.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "running_group.h"

namespace metal_sim {
namespace {

using std::to_string;

struct Access {
  uint64_t time : 56;
  uint64_t thread : 8;
};

// The accesses to one byte of threadgroup memory with which a later one may race.
struct History {
  Access write;
  Access read;
  Access earlier_read;  // By another thread than `read`, in another simdgroup if there was one.
};

History histories[kMaxThreadgroupArrays][kMaxThreadgroupBytes];
std::vector<GuardedBuffer*> buffers;
std::vector<GuardedBuffer*> buffers_with_blind_spots;
// ASan does not say which address a segmentation fault was for.
uintptr_t latest_address;

[[noreturn]] void report(const std::string& problem) {
  std::fprintf(stderr, "%s, in %s\n", problem.c_str(), describe_running_thread().c_str());
  __sanitizer_print_stack_trace();
  std::_Exit(1);
}

std::string describe_place(uintptr_t address) {
  for (size_t index = 0; index < buffers.size(); ++index) {
    const GuardedBuffer& buffer = *buffers[index];
    if (!buffer.surrounds(address)) continue;
    return "byte " + to_string(reinterpret_cast<char*>(address) - buffer.data()) + " of buffer " +
           to_string(index) + ", which spans " + to_string(buffer.extent()) + " bytes";
  }
  return "an address outside every buffer";
}

bool in_my_simdgroup(Access access) {
  return access.thread / kLanes == running.thread->simdgroup_index_in_threadgroup;
}

// Whether no barrier lies between another thread's access and now.
bool is_concurrent(Access access) {
  if (access.time < running.group_fence) return false;
  if (access.thread == running.thread->thread_index_in_threadgroup) return false;
  return !in_my_simdgroup(access) || access.time >= running.simdgroup_fence[access.thread / kLanes];
}

[[noreturn]] void report_race(const char* hazard, Access other, Word array, Word offset) {
  report(std::string("race: ") + hazard + " by thread " + to_string(other.thread) + " with no " +
         (in_my_simdgroup(other) ? "simdgroup" : "threadgroup") +
         "_barrier(mem_flags::mem_threadgroup) between, at byte " + to_string(offset) +
         " of threadgroup array " + to_string(array));
}

// Two writes are left to the comparison of schedules, because writing equal values is harmless.
void check_threadgroup_access(Word index, uintptr_t address, Word bytes, bool is_write) {
  const ThreadgroupArray& array = running.arrays[index];
  const Word start = address - array.address;
  if (start >= array.bytes || bytes > array.bytes - start) {
    report("out of bounds: byte " + to_string(static_cast<long>(start)) + " of threadgroup array " +
           to_string(index) + ", which has " + to_string(array.bytes) + " bytes");
  }
  const Access now{running.clock, running.thread->thread_index_in_threadgroup};
  for (Word offset = start; offset < start + bytes; ++offset) {
    History& history = histories[index][offset];
    if (is_write) {
      for (Access read : {history.read, history.earlier_read}) {
        if (is_concurrent(read)) report_race("a write after a read", read, index, offset);
      }
      history.write = now;
      continue;
    }
    if (is_concurrent(history.write)) {
      report_race("a read after a write", history.write, index, offset);
    }
    const bool outlasts_simdgroup_barriers =
        is_concurrent(history.earlier_read) && !in_my_simdgroup(history.earlier_read);
    if (is_concurrent(history.read) && !outlasts_simdgroup_barriers) {
      history.earlier_read = history.read;
    }
    history.read = now;
  }
}

[[gnu::noinline]] void check_blind_spots(uintptr_t address, Word bytes) {
  for (const GuardedBuffer* buffer : buffers_with_blind_spots) {
    if (buffer->surrounds(address) && !buffer->holds(address, bytes)) {
      report("out of bounds: " + to_string(bytes) + " bytes at " + describe_place(address));
    }
  }
}

Word slot_of(uintptr_t address) {
  return (address - reinterpret_cast<uintptr_t>(array_slots)) / kArraySlotBytes;
}

[[gnu::always_inline]] inline void check(uintptr_t address, Word bytes, bool is_write) {
  latest_address = address;
  const Word slot = slot_of(address);
  if (slot < kMaxThreadgroupArrays) {
    check_threadgroup_access(slot, address, bytes, is_write);
  } else if (!buffers_with_blind_spots.empty()) {
    check_blind_spots(address, bytes);
  }
}

// The alignment sanitizer overlooks `pointer->x`. These accesses are of one scalar or vector, so
// their size is their alignment, except on the stack, where the optimiser makes up its own.
[[gnu::noinline]] void check_misaligned(uintptr_t address, Word bytes) {
  const std::string problem = "misaligned access of " + to_string(bytes) + " bytes at ";
  if (slot_of(address) < kMaxThreadgroupArrays) {
    report(problem + "threadgroup array " + to_string(slot_of(address)));
  }
  for (const GuardedBuffer* buffer : buffers) {
    if (buffer->surrounds(address)) report(problem + describe_place(address));
  }
}

void check(const void* address, Word bytes, bool is_write) {
  if (bytes != 0) check(reinterpret_cast<uintptr_t>(address), bytes, is_write);
}

}  // namespace

void watch_buffers(const std::vector<GuardedBuffer*>& bound) {
  buffers = bound;
  buffers_with_blind_spots.clear();
  for (GuardedBuffer* buffer : bound) {
    if (buffer->has_blind_spots()) buffers_with_blind_spots.push_back(buffer);
  }
}

}  // namespace metal_sim

using namespace metal_sim;

extern "C" {

void __asan_on_error() {
  if (!running.thread) return;
  const auto address = reinterpret_cast<uintptr_t>(__asan_get_report_address());
  std::fprintf(stderr, "invalid access at %s, in %s\n",
               describe_place(address ? address : latest_address).c_str(),
               describe_running_thread().c_str());
}

#define DEFINE_HOOK(name, bytes, is_write)                      \
  void __asan_##name(uintptr_t);                                \
  void metal_sim_##name(uintptr_t address) {                    \
    if (address % bytes != 0) check_misaligned(address, bytes); \
    check(address, bytes, is_write);                            \
    __asan_##name(address);                                     \
  }

#define DEFINE_HOOKS(bytes)              \
  DEFINE_HOOK(load##bytes, bytes, false) \
  DEFINE_HOOK(store##bytes, bytes, true)

DEFINE_HOOKS(1)
DEFINE_HOOKS(2)
DEFINE_HOOKS(4)
DEFINE_HOOKS(8)
DEFINE_HOOKS(16)

void __asan_loadN(uintptr_t, Word);
void __asan_storeN(uintptr_t, Word);

void metal_sim_loadN(uintptr_t address, Word bytes) {
  check(address, bytes, false);
  __asan_loadN(address, bytes);
}

void metal_sim_storeN(uintptr_t address, Word bytes) {
  check(address, bytes, true);
  __asan_storeN(address, bytes);
}

// ASan intercepts the C library's memmove and memset.
void* metal_sim_memmove(void* to, const void* from, Word bytes) {
  check(from, bytes, false);
  check(to, bytes, true);
  return std::memmove(to, from, bytes);
}

void* metal_sim_memcpy(void* to, const void* from, Word bytes) {
  return metal_sim_memmove(to, from, bytes);
}

void* metal_sim_memset(void* to, int value, Word bytes) {
  check(to, bytes, true);
  return std::memset(to, value, bytes);
}
}
