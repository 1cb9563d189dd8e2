#include "queue.h"

#include <mutex>

#include "device.h"

struct dispatch_queue_s {
  std::mutex mutex;
  uint64_t turns = 0;
};

namespace fake_mps {
namespace {

dispatch_queue_s the_queue;
thread_local uint64_t current_turn = 0;

}  // namespace

dispatch_queue_t serial_queue() {
  return &the_queue;
}

uint64_t queue_turn() {
  return current_turn;
}

void require_queue(const char* action) {
  if (current_turn == 0) breach(std::string(action) + " off the queue");
}

extern "C" void dispatch_sync_f(dispatch_queue_t queue, void* context, void (*work)(void*)) {
  if (current_turn != 0) breach("the queue was entered from the queue, which deadlocks");
  const std::lock_guard<std::mutex> lock(queue->mutex);
  current_turn = ++queue->turns;
  try {
    work(context);
  } catch (...) {
    breach("an exception left a block on the queue");
  }
  current_turn = 0;
}

}  // namespace fake_mps
