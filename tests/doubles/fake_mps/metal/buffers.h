#pragma once

#include <Metal/Metal.h>

#include <memory>

#include "memory.h"

namespace fake_mps {

// A breach unless `buffer` is a buffer object that some tensor holds.
const std::shared_ptr<Memory>& memory_to_bind(id<MTLBuffer> buffer);

}  // namespace fake_mps
