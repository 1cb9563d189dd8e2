// The members of torch's MPSStream that an extension may call, behind torch's own header.
#include <ATen/mps/MPSStream.h>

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
    ++fake_mps::fake_mps_counters.waits;
    fake_mps::run_pending_work();
  } else if (type == SyncType::COMMIT || type == SyncType::COMMIT_AND_CONTINUE) {
    ++fake_mps::fake_mps_counters.commits;
  }
}

}  // namespace at::mps

namespace fake_mps {

void commit_and_wait() {
  run_on_queue(
      [] { at::mps::getCurrentMPSStream()->synchronize(at::mps::SyncType::COMMIT_AND_WAIT); });
}

void leave_encoder_open() {
  run_on_queue([] {
    @autoreleasepool {
      lend_encoder();
    }
  });
}

}  // namespace fake_mps
