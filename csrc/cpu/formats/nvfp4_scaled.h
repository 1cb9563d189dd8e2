// NVFP4's blocks, then a tail that starts with the row's float32 scale.
#pragma once

#include "nvfp4.h"

namespace metalq {

struct NVFP4_SCALED : NVFP4_SCALED_Block {
  using Unscaled = NVFP4;
};

}  // namespace metalq
