// Buffer objects, and a pool that hands them out again in stream order as torch's allocator does.
#include "buffers.h"

#include <mutex>
#include <unordered_map>
#include <vector>

#include "device.h"
#include "gpu.h"
#include "queue.h"

@interface FakeBuffer : NSObject <MTLBuffer>
@end

@implementation FakeBuffer
@end

namespace fake_mps {
namespace {

constexpr size_t kMostPoisonedBytes = 16 << 20;
constexpr size_t kMostIdleBytes = 256 << 20;
// Each buffer takes two of the 65,530 mappings that Linux allows a process.
constexpr size_t kMostIdleBuffers = 4096;

struct Pool {
  struct Entry {
    std::shared_ptr<Memory> memory;
    bool taken;
  };

  std::mutex mutex;
  std::unordered_map<void*, Entry> buffers;
  std::unordered_map<size_t, std::vector<void*>> idle_by_length;
  size_t idle_buffers = 0, idle_bytes = 0, taken_bytes = 0;

  void* take(size_t length) {
    void* buffer;
    if (auto& idle = idle_by_length[length]; idle.empty()) {
      auto memory = std::make_shared<Memory>(length);
      buffer = [FakeBuffer new];
      buffers[buffer].memory = std::move(memory);
    } else {
      buffer = idle.back();
      idle.pop_back();
      --idle_buffers;
      idle_bytes -= length;
    }
    buffers[buffer].taken = true;
    taken_bytes += length;
    return buffer;
  }

  void give_back(void* buffer) {
    Entry& entry = buffers.at(buffer);
    const size_t length = entry.memory->length();
    entry.taken = false;
    idle_by_length[length].push_back(buffer);
    taken_bytes -= length;
    idle_bytes += length;
    if (++idle_buffers > kMostIdleBuffers || idle_bytes > kMostIdleBytes) release_idle();
  }

  void release_idle() {
    for (const auto& [length, idle] : idle_by_length) {
      for (void* buffer : idle) {
        buffers.erase(buffer);
        [static_cast<FakeBuffer*>(buffer) release];
      }
    }
    idle_by_length.clear();
    idle_buffers = idle_bytes = 0;
  }
};

// Never destroyed, since tensors may outlive this library's statics.
Pool& pool = *new Pool;

}  // namespace

const std::shared_ptr<Memory>& memory_to_bind(id<MTLBuffer> buffer) {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  const auto found = pool.buffers.find(buffer);
  if (found == pool.buffers.end()) breach("what was bound is not a buffer; is it a data_ptr()?");
  if (!found->second.taken) breach("a buffer was bound after its tensor was freed");
  return found->second.memory;
}

void* take_buffer(size_t length) {
  if (queue_turn() != 0) breach("an allocation on the queue");
  ++fake_mps_counters.allocations;
  std::unique_lock<std::mutex> lock(pool.mutex);
  void* buffer = pool.take(length);
  if (length <= kMostPoisonedBytes && !fake_mps_kernels_off) {
    const auto& memory = pool.buffers[buffer].memory;
    lock.unlock();
    // In stream order, because the last owner's work may still be pending.
    run_on_queue([&] { enqueue(Poisoning{memory}); });
  }
  return buffer;
}

void give_back_buffer(void* buffer) {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  pool.give_back(buffer);
}

void empty_buffer_pool() {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  pool.release_idle();
}

size_t taken_bytes() {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  return pool.taken_bytes;
}

char* contents_of(void* buffer) {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  return pool.buffers.at(buffer).memory->data();
}

}  // namespace fake_mps

// Reads a buffer without waiting, which shows what has not run yet.
extern "C" char* fake_mps_contents(void* buffer) {
  return fake_mps::contents_of(buffer);
}
