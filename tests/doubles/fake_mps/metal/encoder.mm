#include "encoder.h"

#include <bit>

#include "../../simulator/native/kernel_abi.h"
#include "buffers.h"
#include "device.h"
#include "gpu.h"
#include "pipelines.h"
#include "queue.h"

@interface FakeEncoder : NSObject <MTLComputeCommandEncoder>
@end

namespace fake_mps {
namespace {

constexpr size_t kMostInlineBytes = 4096;

// On a Mac a binding outlasts its dispatch, and a kernel would read it in silence. Here it is
// forgotten, as is the pipeline once another op may have had its turn.
struct {
  FakeEncoder* object;
  uint64_t lent_in_turn;
  const Kernel* kernel;
  uint32_t bound_slots;
  Binding bindings[metal_sim::kMaxBuffers];
} open_encoder;

void require_usable(FakeEncoder* encoder) {
  require_queue("the encoder was used");
  if (encoder != open_encoder.object) breach("the encoder was used after the stream ended it");
  if (open_encoder.lent_in_turn != queue_turn()) {
    breach("the encoder was kept from an earlier block on the queue");
  }
}

Binding& bind_slot(NSUInteger slot) {
  if (slot >= metal_sim::kMaxBuffers) breach("there is no slot " + std::to_string(slot));
  open_encoder.bound_slots |= 1u << slot;
  Binding& binding = open_encoder.bindings[slot];
  binding.memory = nullptr;
  binding.offset = 0;
  binding.inline_bytes.clear();
  return binding;
}

std::array<uint32_t, 3> axes_of(MTLSize size) {
  for (const NSUInteger count : {size.width, size.height, size.depth}) {
    if (count == 0 || count > UINT32_MAX) breach("a grid axis of " + std::to_string(count));
  }
  return {uint32_t(size.width), uint32_t(size.height), uint32_t(size.depth)};
}

void encode_dispatch(MTLSize groups, MTLSize threads) {
  const Kernel* kernel = open_encoder.kernel;
  if (!kernel) breach("a dispatch with no pipeline set");
  if (const uint32_t unbound = kernel->declared_slots & ~open_encoder.bound_slots) {
    breach("slot " + std::to_string(std::countr_zero(unbound)) + " of " + kernel->name +
           " was not bound for this dispatch");
  }
  if (1.0 * threads.width * threads.height * threads.depth > kernel->most_threads) {
    breach("more threads than the " + std::to_string(kernel->most_threads) + " that " +
           kernel->name + " allows");
  }
  Dispatch dispatch{kernel, {}, axes_of(groups), axes_of(threads)};
  ++fake_mps_counters.dispatches;
  const int slots = std::bit_width(std::exchange(open_encoder.bound_slots, 0));
  if (!fake_mps_kernels_off) {
    dispatch.bindings.assign(open_encoder.bindings, open_encoder.bindings + slots);
    enqueue(std::move(dispatch));
  }
  for (int slot = 0; slot < slots; ++slot) open_encoder.bindings[slot].memory = nullptr;
}

}  // namespace

id<MTLComputeCommandEncoder> lend_encoder() {
  if (!open_encoder.object) {
    // Metal's is autoreleased too, so the caller needs a pool.
    open_encoder.object = [[[FakeEncoder new] autorelease] retain];
    ++fake_mps_counters.encoders;
  }
  if (std::exchange(open_encoder.lent_in_turn, queue_turn()) != queue_turn()) {
    open_encoder.kernel = nullptr;
    open_encoder.bound_slots = 0;
  }
  return open_encoder.object;
}

void end_encoder() {
  if (open_encoder.object) ++fake_mps_counters.ended_encoders;
  [std::exchange(open_encoder.object, nil) release];
  open_encoder.lent_in_turn = 0;
}

}  // namespace fake_mps

@implementation FakeEncoder
- (void)setComputePipelineState:(id<MTLComputePipelineState>)pipeline {
  fake_mps::require_usable(self);
  // A message first, so that a pipeline that was released shows.
  const bool usable = [pipeline threadExecutionWidth] != 0;
  fake_mps::open_encoder.kernel = usable ? static_cast<FakePipeline*>(pipeline)->kernel : nullptr;
}

- (void)setBuffer:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index {
  fake_mps::require_usable(self);
  fake_mps::Binding& binding = fake_mps::bind_slot(index);
  if (!buffer) {
    fake_mps::open_encoder.bound_slots &= ~(1u << index);
    return;
  }
  binding.memory = fake_mps::memory_to_bind(buffer);
  binding.offset = offset;
  if (offset >= binding.memory->length()) {
    fake_mps::breach("offset " + std::to_string(offset) + " is outside a buffer of " +
                     std::to_string(binding.memory->length()) + " bytes");
  }
}

- (void)setBytes:(const void*)bytes length:(NSUInteger)length atIndex:(NSUInteger)index {
  fake_mps::require_usable(self);
  if (length == 0 || length > fake_mps::kMostInlineBytes) {
    fake_mps::breach("setBytes takes 1 to 4096 bytes, not " + std::to_string(length));
  }
  const char* first = static_cast<const char*>(bytes);
  fake_mps::bind_slot(index).inline_bytes.assign(first, first + length);
}

- (void)dispatchThreadgroups:(MTLSize)groups threadsPerThreadgroup:(MTLSize)threads {
  fake_mps::require_usable(self);
  fake_mps::encode_dispatch(groups, threads);
}

- (void)endEncoding {
  fake_mps::breach("the encoder was ended, but it belongs to the stream");
}
@end
