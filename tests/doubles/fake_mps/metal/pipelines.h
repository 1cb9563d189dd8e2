// The device object, and the way from source to a pipeline. Python does the compiling.
#pragma once

#include <Metal/Metal.h>

#include "gpu.h"

@interface FakePipeline : NSObject <MTLComputePipelineState> {
 @public
  const fake_mps::Kernel* kernel;
}
@end

@interface FakeDevice : NSObject <MTLDevice>
@end
