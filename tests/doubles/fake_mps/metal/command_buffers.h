// The stream's command buffers, which finish in order. All three functions belong on the queue.
#pragma once

#include <Metal/Metal.h>

namespace fake_mps {

id<MTLCommandBuffer> open_command_buffer();
void commit_command_buffer();

// Runs those that are committed, up to `last` if it is given.
void finish_command_buffers(id<MTLCommandBuffer> last = nil);

}  // namespace fake_mps
