// The stream's serial queue, which also guards the encoder and the pending work.
#pragma once

#include <dispatch/dispatch.h>

#include <cstdint>

namespace fake_mps {

dispatch_queue_t serial_queue();

// A number for the block that this thread is running on the queue. Zero off the queue.
uint64_t queue_turn();

void require_queue(const char* action);

template <typename Work>
void run_on_queue(Work work) {
  dispatch_sync_f(serial_queue(), &work, [](void* context) { (*static_cast<Work*>(context))(); });
}

}  // namespace fake_mps
