// What the bridge and torch's headers name of this framework.
#pragma once

#include <Metal/Metal.h>

@interface MPSCommandBuffer : NSObject <MTLCommandBuffer>
- (id<MTLCommandBuffer>)rootCommandBuffer;
@end
