// A bridge that makes one mistake on request: the control for each of the fake's aborts.
#include <ATen/mps/MPSStream.h>

#include <stdexcept>
#include <string_view>

#include "device.h"
#include "queue.h"

namespace fake_mps {
namespace {

// Launches a kernel that takes one buffer and one block of parameters.
class FaultyBridge {
 public:
  explicit FaultyBridge(std::string_view mistake) : mistake_(mistake) {}

  void run(const char* source, const char* name) {
    @autoreleasepool {
      compile(source, name);
    }
    buffer_ = static_cast<char*>(take_buffer(kLength));
    if (makes("freed buffer")) give_back_buffer(buffer_);
    if (makes("encoder taken off the queue")) stream_->commandEncoder();
    if (makes("command buffer taken off the queue")) stream_->commandBuffer();
    if (makes("commit off the queue")) stream_->synchronize(at::mps::SyncType::COMMIT);
    if (makes("no pool")) run_on_queue([&] { stream_->commandEncoder(); });
    run_on_queue([&] { launch_twice(); });
    if (makes("encoder used off the queue")) launch();
    if (makes("encoder kept")) run_on_queue([&] { launch(); });
    commit_and_wait();
  }

 private:
  static constexpr size_t kLength = 1024;

  bool makes(std::string_view mistake) const { return mistake == mistake_; }

  void compile(const char* source, const char* name) {
    MTLCompileOptions* options = [[MTLCompileOptions new] autorelease];
    if (!makes("default language")) [options setLanguageVersion:MTLLanguageVersion3_1];
    if (!makes("fast maths")) [options setFastMathEnabled:NO];
    id<MTLDevice> device = stream_->device();
    id<MTLLibrary> library = [device newLibraryWithSource:[NSString stringWithUTF8String:source]
                                                  options:options
                                                    error:nil];
    if (makes("no function")) name = "";
    id<MTLFunction> function = [library newFunctionWithName:[NSString stringWithUTF8String:name]];
    pipeline_ = [device newComputePipelineStateWithFunction:function error:nil];
    if (makes("released pipeline")) [pipeline_ release];
  }

  void launch_twice() {
    @autoreleasepool {
      encoder_ = stream_->commandEncoder();
      if (makes("second encoder")) [stream_->commandBuffer() computeCommandEncoder];
      if (makes("allocation")) take_buffer(kLength);
      if (makes("wait on the queue")) commit_and_wait();
      if (makes("exception")) throw std::runtime_error("thrown on the queue");
      launch();
      if (makes("encoder ended")) [encoder_ endEncoding];
      if (makes("encoder used after a commit")) stream_->synchronize(at::mps::SyncType::COMMIT);
      launch(/*binds_buffer=*/!makes("stale slot"));
    }
  }

  void launch(bool binds_buffer = true) {
    static const int64_t params[513] = {};
    if (!makes("no pipeline")) [encoder_ setComputePipelineState:pipeline_];
    void* buffer = makes("nil buffer") ? nullptr : buffer_ + (makes("data_ptr") ? 4 : 0);
    if (binds_buffer) {
      [encoder_ setBuffer:static_cast<id<MTLBuffer>>(buffer)
                   offset:makes("offset") ? kLength : kLength / 2
                  atIndex:makes("slot 31") ? 31 : 0];
    }
    if (!makes("unbound slot")) {
      [encoder_ setBytes:params length:makes("long bytes") ? 4097 : 4096 atIndex:1];
    }
    const NSUInteger threads = makes("threads") ? [pipeline_ maxTotalThreadsPerThreadgroup] + 1 : 1;
    [encoder_ dispatchThreadgroups:MTLSizeMake(makes("empty grid") ? 0 : 1, 1, 1)
             threadsPerThreadgroup:MTLSizeMake(threads, 1, 1)];
  }

  std::string_view mistake_;
  at::mps::MPSStream* stream_ = at::mps::getCurrentMPSStream();
  id<MTLComputePipelineState> pipeline_ = nil;
  id<MTLComputeCommandEncoder> encoder_ = nil;
  char* buffer_ = nullptr;
};

}  // namespace

extern "C" void fake_mps_make_mistake(const char* mistake, const char* source, const char* name) {
  FaultyBridge(mistake).run(source, name);
}

}  // namespace fake_mps
