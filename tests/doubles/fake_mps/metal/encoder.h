// The stream's one compute encoder. Both functions belong on the queue.
#pragma once

#include <Metal/Metal.h>

namespace fake_mps {

// Opens one if none is open. It may be used until the current block on the queue ends.
id<MTLComputeCommandEncoder> lend_encoder();

void end_encoder();

}  // namespace fake_mps
