// Compiles shaders, and encodes them on PyTorch's own encoder. Built without ARC, as torch is.
#include "bridge.h"

#include <ATen/mps/MPSStream.h>

#include <atomic>
#include <exception>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "aborts.h"

namespace metalq::mps {
namespace {

constexpr NSUInteger kSimdgroupLanes = 32;
constexpr int64_t kMostBuffers = 31;
constexpr int64_t kMostParams = 4096 / sizeof(int64_t);

struct Kernel {
  id<MTLComputePipelineState> pipeline;
  NSUInteger threads;
};

// Pipelines are never released: encoded work may still refer to them.
std::mutex kernels_mutex;
std::vector<Kernel> kernels;
std::map<std::tuple<std::string, std::string, int64_t>, int64_t> kernel_numbers;

std::atomic<int64_t> commit_interval{0};
std::atomic<int64_t> uncommitted_launches{0};

// MTLLanguageVersion4_0, which older SDKs do not name.
constexpr auto kMetal4 = static_cast<MTLLanguageVersion>(4 << 16);

// Returns an owned pipeline, or nil and the reason. Throwing from here would skip the pool's end.
id<MTLComputePipelineState> make_pipeline(id<MTLDevice> device,
                                          const std::string& source,
                                          const std::string& name,
                                          bool metal_4,
                                          std::string& failure) {
  id<MTLComputePipelineState> pipeline = nil;
  // Or Metal may keep to a few compilations at a time, however many threads ask.
  static std::once_flag once;
  std::call_once(once, [&] { [device setShouldMaximizeConcurrentCompilation:YES]; });
  @autoreleasepool {
    MTLCompileOptions* options = [[MTLCompileOptions new] autorelease];
    // The default follows the SDK that Python was linked with, and bfloat needs 3.1.
    [options setLanguageVersion:metal_4 ? kMetal4 : MTLLanguageVersion3_1];
    // Its replacement, mathMode, needs macOS 15.
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
    [options setFastMathEnabled:NO];
#pragma clang diagnostic pop

    NSError* error = nil;
    id<MTLLibrary> library =
        [device newLibraryWithSource:[NSString stringWithUTF8String:source.c_str()]
                             options:options
                               error:&error];
    id<MTLFunction> function =
        [library newFunctionWithName:[NSString stringWithUTF8String:name.c_str()]];
    if (function) pipeline = [device newComputePipelineStateWithFunction:function error:&error];
    if (library && !function) {
      failure = "the source has no kernel of that name";
    } else if (!pipeline) {
      failure = text_of([error localizedDescription]);
    }
    [function release];
    [library release];
  }
  return pipeline;
}

c10::IntArrayRef take(c10::IntArrayRef& text, int64_t count, int64_t most) {
  TORCH_CHECK(count >= 1 && count <= most && count <= static_cast<int64_t>(text.size()),
              "a malformed list of launches");
  const c10::IntArrayRef taken = text.slice(0, count);
  text = text.slice(count);
  return taken;
}

Kernel kernel_of(int64_t number) {
  const std::lock_guard<std::mutex> lock(kernels_mutex);
  TORCH_CHECK(static_cast<size_t>(number) < kernels.size(), "no kernel has number ", number);
  return kernels[number];
}

Launch take_launch(c10::IntArrayRef& text, c10::ArrayRef<Binding> operands) {
  const c10::IntArrayRef head = take(text, 3, 3);
  const c10::IntArrayRef indices = take(text, head[2], kMostBuffers - 1);
  const int64_t param_count = take(text, 1, 1)[0];
  const c10::IntArrayRef params = take(text, param_count, kMostParams);
  TORCH_CHECK(head[1] > 0, "a launch needs at least one threadgroup");
  const Kernel kernel = kernel_of(head[0]);
  Launch launch{kernel.pipeline, static_cast<size_t>(head[1]), kernel.threads, {}, params};
  for (const int64_t index : indices) {
    TORCH_CHECK(static_cast<size_t>(index) < operands.size() && operands[index].buffer, "operand ",
                index, " of a launch is missing or has no storage");
    launch.bindings.push_back(operands[index]);
  }
  return launch;
}

void encode_launch(id<MTLComputeCommandEncoder> encoder, const Launch& launch) {
  [encoder setComputePipelineState:static_cast<id<MTLComputePipelineState>>(launch.pipeline)];
  NSUInteger slot = 0;
  for (const auto& [buffer, offset] : launch.bindings) {
    [encoder setBuffer:static_cast<id<MTLBuffer>>(buffer) offset:offset atIndex:slot++];
  }
  [encoder setBytes:launch.params.data()
             length:launch.params.size() * sizeof(int64_t)
            atIndex:slot];
  [encoder dispatchThreadgroups:MTLSizeMake(launch.groups, 1, 1)
          threadsPerThreadgroup:MTLSizeMake(launch.threads, 1, 1)];
}

// With no launches, the command buffer is watched all the same.
void watch_and_encode(c10::ArrayRef<Launch> launches) {
  // Both belong to the calling thread, so they are asked for here and every time.
  at::mps::MPSStream* stream = at::mps::getCurrentMPSStream();
  auto& outcomes = aborts::own_outcomes();
  const std::exception_ptr failure = run_on_queue(stream, [&] {
    const int64_t interval = commit_interval;
    aborts::watch(stream, outcomes);
    for (const Launch& launch : launches) {
      // The encoder is torch's: never end or keep it. A commit ends it, so it is asked for anew.
      encode_launch(stream->commandEncoder(), launch);
      if (interval > 0 && ++uncommitted_launches >= interval) {
        uncommitted_launches = 0;
        stream->synchronize(at::mps::SyncType::COMMIT);
        if (&launch != &launches.back()) aborts::watch(stream, outcomes);
      }
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

int64_t compile(const std::string& source, const std::string& name, int64_t threads, bool metal_4) {
  auto key = std::make_tuple(source, name, threads);
  {
    const std::lock_guard<std::mutex> lock(kernels_mutex);
    if (const auto known = kernel_numbers.find(key); known != kernel_numbers.end()) {
      return known->second;
    }
  }
  // Compiling takes a while, so other threads' launches are not locked out meanwhile.
  std::string failure;
  id<MTLComputePipelineState> pipeline =
      make_pipeline(at::mps::getCurrentMPSStream()->device(), source, name, metal_4, failure);
  TORCH_CHECK(pipeline, "Metal could not compile ", name, ": ", failure);

  // The limit falls when a kernel needs many registers.
  const int64_t most_threads = [pipeline maxTotalThreadsPerThreadgroup];
  const NSUInteger lanes = [pipeline threadExecutionWidth];
  if (threads < 1 || threads > most_threads || lanes != kSimdgroupLanes) {
    [pipeline release];
    TORCH_CHECK(false, name, " needs ", threads, " threads in simdgroups of ", kSimdgroupLanes,
                ", but this GPU gives it up to ", most_threads, " in simdgroups of ", lanes);
  }
  const std::lock_guard<std::mutex> lock(kernels_mutex);
  kernels.push_back({pipeline, static_cast<NSUInteger>(threads)});
  return kernel_numbers[std::move(key)] = kernels.size() - 1;
}

Binding binding_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_mps(), "a shader was given a tensor on ", tensor.device());
  // On MPS a storage's data pointer is the buffer object, so data_ptr() is no address.
  return {const_cast<void*>(tensor.storage().data()),
          static_cast<size_t>(tensor.storage_offset() * tensor.element_size())};
}

Launches parse(c10::IntArrayRef text, c10::ArrayRef<Binding> operands) {
  Launches launches;
  while (!text.empty()) launches.push_back(take_launch(text, operands));
  return launches;
}

void encode(c10::ArrayRef<Launch> launches) {
  aborts::raise_if_any();
  watch_and_encode(launches);
}

int64_t watch_work() {
  watch_and_encode({});
  return aborts::own_outcomes().back()->number;
}

int64_t confirm_work(std::optional<int64_t> last) {
  for (const aborts::SharedOutcome& outcome : aborts::own_outcomes()) {
    if (!last || outcome->number <= *last) aborts::wait_for(*outcome);
  }
  aborts::raise_if_any();
  const std::lock_guard<std::mutex> lock(aborts::ledger().mutex);
  return aborts::ledger().aborted;
}

void set_commit_interval(int64_t launches) {
  commit_interval = launches;
  uncommitted_launches = 0;
}

std::string device_name() {
  id<MTLDevice> device = at::mps::getCurrentMPSStream()->device();
  @autoreleasepool {
    return text_of([device name]);
  }
}

}  // namespace metalq::mps
