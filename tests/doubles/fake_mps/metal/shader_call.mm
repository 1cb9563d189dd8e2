// The encoding behind a call to a kernel from torch.mps.compile_shader.
#include "encoder.h"
#include "pipelines.h"
#include "queue.h"

// Mirrored in shader_library.py.
struct ShaderArgument {
  id<MTLBuffer> buffer;
  NSUInteger offset;
  const void* inline_bytes;
  NSUInteger inline_length;
};

extern "C" FakePipeline* fake_mps_new_pipeline(const fake_mps::Kernel* kernel) {
  FakePipeline* pipeline = [FakePipeline new];
  pipeline->kernel = kernel;
  return pipeline;
}

extern "C" void fake_mps_call_shader(FakePipeline* pipeline,
                                     const ShaderArgument* arguments,
                                     size_t count,
                                     const MTLSize* groups,
                                     const MTLSize* threads) {
  fake_mps::run_on_queue([&] {
    @autoreleasepool {
      id<MTLComputeCommandEncoder> encoder = fake_mps::lend_encoder();
      [encoder setComputePipelineState:pipeline];
      for (size_t slot = 0; slot < count; ++slot) {
        const ShaderArgument& argument = arguments[slot];
        if (argument.inline_bytes) {
          [encoder setBytes:argument.inline_bytes length:argument.inline_length atIndex:slot];
        } else {
          [encoder setBuffer:argument.buffer offset:argument.offset atIndex:slot];
        }
      }
      [encoder dispatchThreadgroups:*groups threadsPerThreadgroup:*threads];
    }
  });
}
