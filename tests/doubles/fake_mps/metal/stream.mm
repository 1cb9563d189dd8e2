// The members of torch's MPSStream that an extension may call, behind torch's own header.
#include <ATen/mps/MPSStream.h>

#include <cstring>

#include "buffers.h"
#include "command_buffers.h"
#include "device.h"
#include "encoder.h"
#include "gpu.h"
#include "pipelines.h"
#include "queue.h"

@implementation MPSCommandBuffer
// A Mac objects only if another op has just left the stream's encoder open.
- (id<MTLComputeCommandEncoder>)computeCommandEncoder {
  fake_mps::breach("a second encoder was made; take the stream's");
}

- (id<MTLCommandBuffer>)rootCommandBuffer {
  fake_mps::require_queue("the command buffer was used");
  return fake_mps::open_command_buffer();
}
@end

namespace at::mps {

MPSStream::MPSStream(Stream stream) : _stream(stream) {
  _commandBuffer = [MPSCommandBuffer new];
  _serialQueue = fake_mps::serial_queue();
}

MPSStream* getCurrentMPSStream() {
  static auto* stream = new MPSStream(Stream(Stream::DEFAULT, Device(kMPS, 0)));
  return stream;
}

id<MTLDevice> MPSStream::device() const {
  static FakeDevice* device = [FakeDevice new];
  return device;
}

MPSCommandBuffer* MPSStream::commandBuffer() {
  fake_mps::require_queue("the command buffer was taken");
  return _commandBuffer;
}

id<MTLComputeCommandEncoder> MPSStream::commandEncoder() {
  fake_mps::require_queue("the encoder was taken");
  return fake_mps::lend_encoder();
}

void MPSStream::synchronize(SyncType type) {
  fake_mps::require_queue("the stream was synchronised");
  fake_mps::end_encoder();
  if (type == SyncType::COMMIT_AND_WAIT) {
    fake_mps::count_wait();
    fake_mps::commit_command_buffer();
    fake_mps::finish_command_buffers();
  } else if (type == SyncType::COMMIT || type == SyncType::COMMIT_AND_CONTINUE) {
    ++fake_mps::fake_mps_counters.commits;
    fake_mps::commit_command_buffer();
  }
}

}  // namespace at::mps

namespace fake_mps {

void commit_and_wait() {
  run_on_queue(
      [] { at::mps::getCurrentMPSStream()->synchronize(at::mps::SyncType::COMMIT_AND_WAIT); });
}

void commit_copy(void* buffer, size_t offset, const void* source, size_t length) {
  run_on_queue([&] {
    const auto memory = memory_to_bind(static_cast<id<MTLBuffer>>(buffer));
    enqueue([=] { std::memcpy(memory->data() + offset, source, length); });
    at::mps::getCurrentMPSStream()->synchronize(at::mps::SyncType::COMMIT);
  });
}

void leave_encoder_open() {
  run_on_queue([] {
    @autoreleasepool {
      lend_encoder();
    }
  });
}

}  // namespace fake_mps
