// Only torch's headers name this.
#pragma once

@class MPSCommandBuffer;
