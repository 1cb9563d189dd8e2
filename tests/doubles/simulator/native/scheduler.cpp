// Lanes run one after another up to the next simd operation, and simdgroups one after another up
// to the next threadgroup barrier. That is as far from lockstep as Metal allows, so a shader that
// lacks a barrier gives different results in the two orders.
#include "scheduler.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "fiber.h"
#include "running_group.h"

namespace metal_sim {

RunningGroup running;
alignas(64) unsigned char array_slots[kMaxThreadgroupArrays][kArraySlotBytes];

std::string describe_running_thread() {
  const unsigned* group = running.thread->threadgroup_position_in_grid;
  return "thread " + std::to_string(running.thread->thread_index_in_threadgroup) +
         " of threadgroup (" + std::to_string(group[0]) + ", " + std::to_string(group[1]) + ", " +
         std::to_string(group[2]) + ")";
}

namespace {

using std::to_string;

struct Kernel {
  void (*run_thread)(void* const* pointers, const Position* position);
  Binding bindings[kMaxBuffers];
};

// One thread's arrival at an operation that others must reach too.
struct Step {
  Operation operation;
  Line line;
  Word call_path;  // Tells apart two calls of one helper function.
  Word arguments[2];

  bool same_site(const Step& other) const {
    return operation == other.operation && line == other.line && call_path == other.call_path;
  }
};

struct Thread {
  Context context;
  Position position;
};

// A phase is one pass over a simdgroup's lanes. The first lane to run records its steps, and the
// others must repeat them.
struct Phase {
  std::vector<Step> steps;
  size_t repeated;
  unsigned leader;
  // Lanes read one exchange while those ahead of them already fill the other.
  Exchange exchanges[2];
  unsigned filling;
};

struct Launch {
  const Kernel* kernel;
  void* const* pointers;
  bool reverse;
  unsigned thread_count;
  Word threadgroup_bytes;
  Thread threads[kMaxThreads];
  Phase phase;
  Context scheduler;
  std::string fault;
};

std::mutex launch_mutex;
Launch launch;

std::string describe(const Step& step) {
  static const char* const names[] = {"the end of the kernel",
                                      "threadgroup_barrier",
                                      "simdgroup_barrier",
                                      "simd_sum",
                                      "simd_max",
                                      "simd_shuffle_xor",
                                      "simdgroup_load",
                                      "simdgroup_store",
                                      "simdgroup_multiply_accumulate"};
  std::string name = names[static_cast<int>(step.operation)];
  if (step.operation == Operation::kReturn) return name;
  return name + " on line " + to_string(static_cast<int>(step.line));
}

std::string describe_divergence(const Step& step, const Step& expected, unsigned other_thread) {
  std::string here = describe(step), there = describe(expected);
  return "divergent control flow: " + describe_running_thread() + " reached " + here +
         ", but thread " + to_string(other_thread) + " reached " +
         (here == there ? "it through another call" : there);
}

// The functions from here to thread_body run on a fiber.

void yield() {
  Thread& thread = launch.threads[running.thread->thread_index_in_threadgroup];
  metal_sim_switch(&thread.context, launch.scheduler);
}

// The fiber is never resumed, so the text is moved to where it will be freed.
void fail(std::string&& report) {
  launch.fault = std::move(report);
  yield();
}

// Kernels keep frame pointers, and a fiber's outermost one is null.
[[gnu::always_inline]] inline Word hash_call_path() {
  Word hash = 0;
  for (auto* frame = static_cast<const Word*>(__builtin_frame_address(0)); frame[0] != 0;
       frame = reinterpret_cast<const Word*>(frame[0])) {
    hash = hash * 0x100000001b3 + frame[1];
  }
  return hash;
}

void take_step(const Step& step) {
  Phase& phase = launch.phase;
  if (running.thread->thread_index_in_threadgroup == phase.leader) {
    phase.steps.push_back(step);
    return;
  }
  // A lane that has matched so far cannot run past the end: the last step is one that yields.
  const Step& expected = phase.steps[phase.repeated++];
  if (!step.same_site(expected)) fail(describe_divergence(step, expected, phase.leader));
  if (std::memcmp(step.arguments, expected.arguments, sizeof step.arguments) != 0) {
    fail("non-uniform arguments: " + describe_running_thread() + " and thread " +
         to_string(phase.leader) + " disagree at " + describe(step));
  }
}

void require_whole_simdgroup(const Step& step) {
  if (launch.phase.exchanges[0].lanes != kLanes) {
    fail(describe(step) + " needs a whole simdgroup of 32 threads");
  }
}

void thread_body() {
  launch.kernel->run_thread(launch.pointers, running.thread);
  take_step({Operation::kReturn, {}, 0, {}});
  yield();
}

// The functions below run on the caller's stack.

template <typename Index>
Index in_order(Index turn, Index count) {
  return launch.reverse ? count - 1 - turn : turn;
}

bool orders_threadgroup_memory(const Step& barrier) {
  return barrier.arguments[0] != 0;
}

// Runs one simdgroup until it reaches a threadgroup barrier or returns. False on a fault.
bool run_simdgroup(unsigned simdgroup) {
  Phase& phase = launch.phase;
  const unsigned first = simdgroup * kLanes;
  const unsigned lanes = std::min<unsigned>(kLanes, launch.thread_count - first);
  phase.leader = first + in_order(0u, lanes);
  phase.exchanges[0].lanes = phase.exchanges[1].lanes = lanes;
  while (true) {
    phase.steps.clear();
    phase.filling ^= 1;
    for (unsigned turn = 0; turn < lanes; ++turn) {
      Thread& thread = launch.threads[first + in_order(turn, lanes)];
      running.thread = &thread.position;
      phase.repeated = 0;
      metal_sim_switch(&launch.scheduler, thread.context);
      if (!launch.fault.empty()) return false;
    }
    const Step& last = phase.steps.back();
    if (last.operation == Operation::kReturn) return true;
    if (last.operation == Operation::kThreadgroupBarrier) return true;
    if (last.operation == Operation::kSimdgroupBarrier && orders_threadgroup_memory(last)) {
      running.simdgroup_fence[simdgroup] = ++running.clock;
    }
  }
}

void start_group(const unsigned group[3], const uint32_t shape[3]) {
  for (unsigned index = 0; index < launch.thread_count; ++index) {
    const unsigned within[3] = {index % shape[0], index / shape[0] % shape[1],
                                index / shape[0] / shape[1]};
    Position& position = launch.threads[index].position;
    for (int axis = 0; axis < 3; ++axis) {
      position.threadgroup_position_in_grid[axis] = group[axis];
      position.thread_position_in_threadgroup[axis] = within[axis];
      position.thread_position_in_grid[axis] = group[axis] * shape[axis] + within[axis];
    }
    position.thread_index_in_threadgroup = index;
    position.simdgroup_index_in_threadgroup = index / kLanes;
    position.thread_index_in_simdgroup = index % kLanes;
    launch.threads[index].context = start_fiber(index, thread_body);
  }
  std::fill_n(running.arrays, kMaxThreadgroupArrays, ThreadgroupArray{});
  launch.threadgroup_bytes = 0;
  running.group_fence = ++running.clock;
}

void finish_group() {
  const unsigned simdgroups = (launch.thread_count + kLanes - 1) / kLanes;
  while (true) {
    Step stop{};
    for (unsigned turn = 0; turn < simdgroups; ++turn) {
      if (!run_simdgroup(in_order(turn, simdgroups))) return;
      const Step& last = launch.phase.steps.back();
      if (turn == 0) stop = last;
      if (!last.same_site(stop)) {
        launch.fault = describe_divergence(last, stop, in_order(0u, simdgroups) * kLanes);
        return;
      }
    }
    if (stop.operation == Operation::kReturn) return;
    if (orders_threadgroup_memory(stop)) running.group_fence = ++running.clock;
  }
}

const Kernel* load_kernel(const char* path) {
  static std::map<std::string, Kernel> kernels;
  if (auto found = kernels.find(path); found != kernels.end()) return &found->second;
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* run_thread = library ? dlsym(library, "metal_sim_run_thread") : nullptr;
  void* get_bindings = run_thread ? dlsym(library, "metal_sim_get_bindings") : nullptr;
  if (!get_bindings) {
    launch.fault = std::string("cannot load the kernel: ") + dlerror();
    return nullptr;
  }
  Kernel& kernel = kernels[path];
  kernel.run_thread = reinterpret_cast<decltype(kernel.run_thread)>(run_thread);
  reinterpret_cast<void (*)(Binding*)>(get_bindings)(kernel.bindings);
  return &kernel;
}

std::string check_bindings(const uint64_t* lengths, uint32_t count) {
  if (count > kMaxBuffers) return to_string(count) + " buffers are bound; the limit is 31";
  for (unsigned index = 0; index < kMaxBuffers; ++index) {
    const Binding& binding = launch.kernel->bindings[index];
    if (!binding.declared) continue;
    const std::string buffer = "buffer " + to_string(index);
    if (index >= count || !launch.pointers[index]) return buffer + " is not bound";
    if (lengths[index] < binding.least_bytes) {
      return buffer + " holds " + to_string(lengths[index]) +
             " bytes, but the kernel's parameter needs " + to_string(binding.least_bytes);
    }
  }
  return {};
}

std::string check_grid(const uint32_t groups[3], const uint32_t threads[3]) {
  for (int axis = 0; axis < 3; ++axis) {
    if (groups[axis] == 0 || threads[axis] == 0) return "the grid is empty";
    if (uint64_t{groups[axis]} * threads[axis] > UINT32_MAX) return "the grid overflows a uint";
  }
  if (1.0 * threads[0] * threads[1] * threads[2] > kMaxThreads) {
    return "a threadgroup has more than 256 threads";
  }
  if (groups[1] > 65535 || groups[2] > 65535) return "more than 65535 threadgroups in y or z";
  return {};
}

void run_grid(const uint32_t groups[3], const uint32_t threads[3]) {
  launch.thread_count = threads[0] * threads[1] * threads[2];
  const uint64_t count = uint64_t{groups[0]} * groups[1] * groups[2];
  for (uint64_t turn = 0; turn < count && launch.fault.empty(); ++turn) {
    const uint64_t index = in_order(turn, count);
    const unsigned group[3] = {unsigned(index % groups[0]), unsigned(index / groups[0] % groups[1]),
                               unsigned(index / groups[0] / groups[1])};
    start_group(group, threads);
    finish_group();
  }
  running.thread = nullptr;
}

}  // namespace
}  // namespace metal_sim

using namespace metal_sim;

void metal_sim_barrier(Operation operation, Line line, bool orders_threadgroup_memory) {
  take_step({operation, line, hash_call_path(), {orders_threadgroup_memory}});
  yield();
}

Word metal_sim_exchange(Operation operation, Line line, Word low, Word high) {
  const Step step{operation, line, hash_call_path(), {}};
  if (operation == Operation::kMatrixMultiply) require_whole_simdgroup(step);
  take_step(step);
  Exchange& exchange = launch.phase.exchanges[launch.phase.filling];
  const Word value[2] = {low, high};
  std::memcpy(exchange.values[running.thread->thread_index_in_simdgroup], value, sizeof value);
  yield();
  return reinterpret_cast<Word>(&exchange);
}

void metal_sim_uniform(Operation operation, Line line, Word first, Word second) {
  const Step step{operation, line, hash_call_path(), {first, second}};
  if (operation != Operation::kSimdShuffleXor) require_whole_simdgroup(step);
  take_step(step);
}

unsigned metal_sim_lane() {
  return running.thread->thread_index_in_simdgroup;
}

Word metal_sim_threadgroup_array(unsigned index, Word bytes, Word alignment) {
  if (index >= kMaxThreadgroupArrays) fail("the simulator holds at most 64 threadgroup arrays");
  ThreadgroupArray& array = running.arrays[index];
  if (array.address != 0) return array.address;
  launch.threadgroup_bytes = (launch.threadgroup_bytes + alignment - 1) / alignment * alignment;
  launch.threadgroup_bytes += bytes;
  if (launch.threadgroup_bytes > kMaxThreadgroupBytes) {
    fail(to_string(launch.threadgroup_bytes) + " bytes of threadgroup memory; the limit is 32768");
  }
  // Aligned as declared and no better, which is all that Metal and CUDA promise.
  unsigned char* start = array_slots[index] + kArraySlotBytes / 2 + alignment;
  std::memset(start, 0xFF, bytes);
  array = {reinterpret_cast<Word>(start), bytes};
  return array.address;
}

const char* metal_sim_launch(const char* library,
                             void* const* pointers,
                             const uint64_t* lengths,
                             uint32_t buffer_count,
                             const uint32_t groups[3],
                             const uint32_t threads[3],
                             MetalSimSchedule schedule) {
  const std::lock_guard<std::mutex> lock(launch_mutex);
  launch.fault.clear();
  launch.kernel = load_kernel(library);
  launch.pointers = pointers;
  launch.reverse = schedule == kMetalSimReverse;
  if (launch.fault.empty()) launch.fault = check_bindings(lengths, buffer_count);
  if (launch.fault.empty()) launch.fault = check_grid(groups, threads);
  if (launch.fault.empty()) run_grid(groups, threads);
  thread_local std::string report;
  report = launch.fault;
  return report.empty() ? nullptr : report.c_str();
}

uint32_t metal_sim_writable_buffers(const char* library) {
  const std::lock_guard<std::mutex> lock(launch_mutex);
  const Kernel* kernel = load_kernel(library);
  uint32_t mask = 0;
  for (unsigned index = 0; kernel && index < kMaxBuffers; ++index) {
    mask |= uint32_t{kernel->bindings[index].writable} << index;
  }
  return mask;
}
