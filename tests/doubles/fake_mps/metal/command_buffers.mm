#include "command_buffers.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <thread>

#include "device.h"
#include "gpu.h"
#include "queue.h"

// A block on the stack names this as its class.
extern "C" {
void* _NSConcreteStackBlock[32];
}

namespace fake_mps {
namespace {

// A copy of a block that outlives its scope, by the layout in clang's Block ABI.
class KeptHandler {
 public:
  explicit KeptHandler(MTLCommandBufferHandler handler) {
    const auto* given = reinterpret_cast<const Block*>(handler);
    block_ = static_cast<Block*>(std::malloc(given->descriptor->size));
    std::memcpy(block_, given, given->descriptor->size);
    if (block_->flags & kHasHelpers) block_->descriptor->copy(block_, given);
  }
  KeptHandler(const KeptHandler&) = delete;

  ~KeptHandler() {
    if (block_->flags & kHasHelpers) block_->descriptor->dispose(block_);
    std::free(block_);
  }

  void operator()(id<MTLCommandBuffer> buffer) const { block_->invoke(block_, buffer); }

 private:
  static constexpr int kHasHelpers = 1 << 25;

  struct Block {
    void* isa;
    int flags, reserved;
    void (*invoke)(Block*, id<MTLCommandBuffer>);
    struct Descriptor {
      unsigned long reserved, size;
      void (*copy)(Block*, const Block*);
      void (*dispose)(Block*);
    }* descriptor;
  };

  Block* block_;
};

struct Contents {
  std::vector<Command> commands;
  std::deque<KeptHandler> handlers;
};

// Counts only the buffers that hold launches or copies.
struct {
  int64_t spared = 0, doomed = 0, code = 0;
  std::string cause;
} planned_aborts;

}  // namespace
}  // namespace fake_mps

@interface FakeCommandBuffer : NSObject <MTLCommandBuffer> {
 @public
  fake_mps::Contents* contents;
  MTLCommandBufferStatus state;
  NSError* failure;
}
@end

namespace fake_mps {
namespace {

FakeCommandBuffer* open_buffer = nil;
std::deque<FakeCommandBuffer*> committed_buffers;

bool is_poisoning(const Command& command) {
  return std::holds_alternative<Poisoning>(command);
}

bool is_doomed(const Contents& contents) {
  if (planned_aborts.doomed == 0 || std::ranges::all_of(contents.commands, is_poisoning)) {
    return false;
  }
  if (planned_aborts.spared-- > 0) return false;
  --planned_aborts.doomed;
  return true;
}

void finish(FakeCommandBuffer* buffer) {
  const std::unique_ptr<Contents> contents(std::exchange(buffer->contents, nullptr));
  const bool is_aborted = is_doomed(*contents);
  for (Command& command : contents->commands) {
    if (!is_aborted || is_poisoning(command)) execute(command);
  }
  if (is_aborted) {
    ++fake_mps_counters.aborts;
    @autoreleasepool {
      buffer->failure = [[NSError saying:planned_aborts.cause.c_str()
                                    code:planned_aborts.code] retain];
    }
  }
  buffer->state = is_aborted ? MTLCommandBufferStatusError : MTLCommandBufferStatusCompleted;
  // On a thread with no pool, where an exception ends the process.
  for (const KeptHandler& handler : contents->handlers) {
    std::thread([&] { handler(buffer); }).join();
  }
  [buffer release];
}

}  // namespace

id<MTLCommandBuffer> open_command_buffer() {
  if (!open_buffer) {
    open_buffer = [FakeCommandBuffer new];
    open_buffer->contents = new Contents;
  }
  return open_buffer;
}

void enqueue(Command command) {
  open_command_buffer();
  open_buffer->contents->commands.push_back(std::move(command));
}

void commit_command_buffer() {
  if (!open_buffer) return;
  open_buffer->state = MTLCommandBufferStatusCommitted;
  committed_buffers.push_back(std::exchange(open_buffer, nil));
}

void finish_command_buffers(id<MTLCommandBuffer> last) {
  while (!committed_buffers.empty() && [last status] < MTLCommandBufferStatusCompleted) {
    finish(committed_buffers.front());
    committed_buffers.pop_front();
  }
}

extern "C" void fake_mps_abort(int64_t spared, int64_t doomed, int64_t code, const char* cause) {
  run_on_queue([&] { planned_aborts = {spared, doomed, code, cause}; });
}

}  // namespace fake_mps

@implementation FakeCommandBuffer
- (void)addCompletedHandler:(MTLCommandBufferHandler)handler {
  fake_mps::require_queue("a handler was added");
  if (state != MTLCommandBufferStatusNotEnqueued) fake_mps::breach("a handler came after a commit");
  ++fake_mps::fake_mps_counters.handlers;
  contents->handlers.emplace_back(handler);
}

- (void)waitUntilCompleted {
  fake_mps::run_on_queue([&] {
    if (state < MTLCommandBufferStatusCommitted) {
      fake_mps::breach("a wait for a buffer that was never committed, which hangs");
    }
    if (state >= MTLCommandBufferStatusCompleted) return;
    fake_mps::count_wait();
    fake_mps::finish_command_buffers(self);
  });
}

- (MTLCommandBufferStatus)status {
  return state;
}

- (NSError*)error {
  return failure;
}

- (void)dealloc {
  [failure release];
  [super dealloc];
}
@end
