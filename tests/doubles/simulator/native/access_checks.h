// Judges every load and store of a sanitized kernel, and names the thread and buffer in a report.
#pragma once

#include <vector>

#include "guarded_buffer.h"

namespace metal_sim {

// The buffers of the launch to come, by index. They must outlive it.
void watch_buffers(const std::vector<GuardedBuffer*>& buffers);

}  // namespace metal_sim
