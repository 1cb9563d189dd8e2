// What the bridge and torch's MPSStream.h name of this framework.
#pragma once

#include <Metal/Metal.h>

@interface MPSCommandBuffer : NSObject
- (id<MTLComputeCommandEncoder>)computeCommandEncoder;
- (id<MTLCommandBuffer>)rootCommandBuffer;
@end
