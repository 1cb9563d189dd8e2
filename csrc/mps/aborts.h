// Learns of command buffers that Metal aborts, which leave their outputs unwritten. Before 2.15
// torch never asks. This is Objective-C++, for bridge.mm alone.
#pragma once

#include <ATen/mps/MPSStream.h>

#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

namespace metalq::mps {

inline std::string text_of(NSString* text) {
  return text ? [text UTF8String] : "no message";
}

// Runs `work` on the stream's queue. Gives what it threw, which would end the process there.
template <typename Work>
std::exception_ptr run_on_queue(at::mps::MPSStream* stream, const Work& work) {
  struct Turn {
    const Work& work;
    std::exception_ptr failure;
  } turn{work, nullptr};
  dispatch_sync_f(stream->queue(), &turn, [](void* context) {
    Turn& own = *static_cast<Turn*>(context);
    @autoreleasepool {
      try {
        own.work();
      } catch (...) {
        own.failure = std::current_exception();
      }
    }
  });
  return turn.failure;
}

namespace aborts {

// What becomes of one command buffer.
struct Outcome {
  at::mps::MPSStream* stream = nullptr;
  int64_t number = 0;
  // Retained until it has finished, and nil from then on.
  id<MTLCommandBuffer> buffer = nil;
  bool is_aborted = false;
  NSError* error = nil;

  ~Outcome() { [error release]; }
};

using SharedOutcome = std::shared_ptr<Outcome>;

struct Ledger {
  // Guards the outcomes too. Metal's thread takes it, so it is never held over a commit or a wait.
  std::mutex mutex;
  std::unordered_map<at::mps::MPSStream*, SharedOutcome> newest;
  int64_t watched = 0, aborted = 0;
  // For any thread to raise, since the one that launched the work may have ended.
  SharedOutcome unreported;
};

// Never destroyed, since a handler may run while the process exits.
inline Ledger& ledger() {
  static Ledger* const kept = new Ledger;
  return *kept;
}

// Those that hold this thread's work, oldest first. Threads share buffers, and each must be told.
inline std::deque<SharedOutcome>& own_outcomes() {
  thread_local std::deque<SharedOutcome> outcomes;
  return outcomes;
}

// On Metal's thread, where an exception would end the process. So it allocates nothing.
inline void note_completion(const SharedOutcome& outcome) {
  @autoreleasepool {
    const std::lock_guard<std::mutex> lock(ledger().mutex);
    if ([outcome->buffer status] == MTLCommandBufferStatusError) {
      outcome->is_aborted = true;
      outcome->error = [[outcome->buffer error] retain];
      ++ledger().aborted;
      if (!ledger().unreported) ledger().unreported = outcome;
    }
    [outcome->buffer autorelease];
    outcome->buffer = nil;
  }
}

// On the stream's queue. Gives the command buffer that is being filled a handler, if it has none.
inline void watch(at::mps::MPSStream* stream, std::deque<SharedOutcome>& own) {
  // Torch's object lasts through commits, each of which puts a new buffer inside it.
  id<MTLCommandBuffer> buffer = [stream->commandBuffer() rootCommandBuffer];
  std::unique_lock<std::mutex> lock(ledger().mutex);
  SharedOutcome& newest = ledger().newest[stream];
  const bool is_new = !newest || newest->buffer != buffer;
  if (is_new) {
    newest = std::make_shared<Outcome>();
    newest->stream = stream;
    newest->number = ++ledger().watched;
    newest->buffer = [buffer retain];
  }
  if (own.empty() || own.back() != newest) own.push_back(newest);
  lock.unlock();
  if (!is_new) return;
  const SharedOutcome outcome = own.back();
  // Not MPSStream::addCompletedHandler, which enters the queue again.
  [buffer addCompletedHandler:^(id<MTLCommandBuffer>) {
    note_completion(outcome);
  }];
}

// Metal's wait lasts until the buffer's handlers have run.
inline void wait_for(const Outcome& outcome) {
  std::unique_lock<std::mutex> lock(ledger().mutex);
  id<MTLCommandBuffer> buffer = [outcome.buffer retain];
  lock.unlock();
  if (!buffer) return;
  const std::exception_ptr failure = run_on_queue(outcome.stream, [&] {
    if ([buffer status] < MTLCommandBufferStatusCommitted) {
      outcome.stream->synchronize(at::mps::SyncType::COMMIT);
    }
  });
  if (!failure) [buffer waitUntilCompleted];
  [buffer release];
  if (failure) std::rethrow_exception(failure);
}

// Forgets this thread's buffers that have ended well.
inline SharedOutcome first_abort() {
  std::deque<SharedOutcome>& own = own_outcomes();
  const std::lock_guard<std::mutex> lock(ledger().mutex);
  for (; !own.empty() && !own.front()->buffer; own.pop_front()) {
    if (own.front()->is_aborted) return own.front();
  }
  return ledger().unreported;
}

// Work that is under way often fails for the same cause, and must not be blamed on a later call.
inline void drain(at::mps::MPSStream* stream) {
  for (const SharedOutcome& outcome : own_outcomes()) wait_for(*outcome);
  own_outcomes().clear();
  // From 2.15 this throws torch's own report of the same abort, which is dropped.
  run_on_queue(stream, [&] {
    stream->commandBuffer();
    stream->synchronize(at::mps::SyncType::COMMIT_AND_WAIT);
  });
  const std::lock_guard<std::mutex> lock(ledger().mutex);
  ledger().unreported = nullptr;
}

// Off the queue. It waits only if it is going to throw.
inline void raise_if_any() {
  const SharedOutcome aborted = first_abort();
  if (!aborted) return;
  drain(aborted->stream);
  std::string message = "Metal aborted work on the GPU: ";
  @autoreleasepool {
    message += text_of([aborted->error localizedDescription]);
  }
  message += ". Tensors and caches that were written since then hold wrong values.";
  const auto code = static_cast<NSUInteger>([aborted->error code]);
  TORCH_CHECK_WITH(OutOfMemoryError, code != MTLCommandBufferErrorOutOfMemory, message,
                   " The GPU is out of memory: close other programs, or use a smaller model, a "
                   "shorter prompt or an expert budget.");
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, static_cast<int32_t>(code), message);
}

}  // namespace aborts
}  // namespace metalq::mps
