// Compiles shaders, and encodes them on PyTorch's own encoder. Built without ARC, as torch is.
#include "bridge.h"

#include <ATen/mps/MPSStream.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <exception>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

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

std::string text_of(NSString* text) {
  return text ? [text UTF8String] : "no message";
}

// Returns an owned pipeline, or nil and the reason. Throwing from here would skip the pool's end.
id<MTLComputePipelineState> make_pipeline(id<MTLDevice> device,
                                          const std::string& source,
                                          const std::string& name,
                                          bool metal_4,
                                          std::string& failure) {
  id<MTLComputePipelineState> pipeline = nil;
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

struct Binding {
  id<MTLBuffer> buffer;
  NSUInteger offset;
};

struct Launch {
  Kernel kernel;
  NSUInteger groups;
  c10::IntArrayRef operands;
  c10::IntArrayRef params;
};

// All that the queue needs, gathered beforehand: no ATen op or allocation may run on it.
struct Work {
  at::mps::MPSStream* stream;
  c10::SmallVector<Binding, 8> bindings;
  c10::SmallVector<Launch, 4> launches;
  std::exception_ptr failure;
};

Binding binding_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_mps(), "a shader was given a tensor on ", tensor.device());
  // On MPS a storage's data pointer is the buffer object, so data_ptr() is no address.
  void* buffer = const_cast<void*>(tensor.storage().data());
  return {static_cast<id<MTLBuffer>>(buffer),
          static_cast<NSUInteger>(tensor.storage_offset() * tensor.element_size())};
}

c10::IntArrayRef take(c10::IntArrayRef& program, int64_t count, int64_t most) {
  TORCH_CHECK(count >= 1 && count <= most && count <= static_cast<int64_t>(program.size()),
              "a malformed launch program");
  const c10::IntArrayRef taken = program.slice(0, count);
  program = program.slice(count);
  return taken;
}

Launch take_launch(c10::IntArrayRef& program, c10::ArrayRef<Binding> bindings) {
  const c10::IntArrayRef head = take(program, 3, 3);
  const c10::IntArrayRef operands = take(program, head[2], kMostBuffers - 1);
  const int64_t param_count = take(program, 1, 1)[0];
  const c10::IntArrayRef params = take(program, param_count, kMostParams);
  TORCH_CHECK(head[1] > 0, "a launch needs at least one threadgroup");
  for (const int64_t operand : operands) {
    TORCH_CHECK(static_cast<size_t>(operand) < bindings.size() && bindings[operand].buffer,
                "operand ", operand, " of a launch is missing or has no storage");
  }
  const std::lock_guard<std::mutex> lock(kernels_mutex);
  TORCH_CHECK(static_cast<size_t>(head[0]) < kernels.size(), "no kernel has number ", head[0]);
  return {kernels[head[0]], static_cast<NSUInteger>(head[1]), operands, params};
}

void encode_launches(const Work& work) {
  // The encoder is torch's, and may be in the middle of its work: never end or keep it.
  id<MTLComputeCommandEncoder> encoder = work.stream->commandEncoder();
  for (const Launch& launch : work.launches) {
    [encoder setComputePipelineState:launch.kernel.pipeline];
    NSUInteger slot = 0;
    for (const int64_t operand : launch.operands) {
      const Binding& binding = work.bindings[operand];
      [encoder setBuffer:binding.buffer offset:binding.offset atIndex:slot++];
    }
    [encoder setBytes:launch.params.data()
               length:launch.params.size() * sizeof(int64_t)
              atIndex:slot];
    [encoder dispatchThreadgroups:MTLSizeMake(launch.groups, 1, 1)
            threadsPerThreadgroup:MTLSizeMake(launch.kernel.threads, 1, 1)];
  }
  const int64_t interval = commit_interval;
  if (interval > 0 && (uncommitted_launches += work.launches.size()) >= interval) {
    uncommitted_launches = 0;
    work.stream->synchronize(at::mps::SyncType::COMMIT);
  }
}

void run_on_queue(void* context) {
  Work& work = *static_cast<Work*>(context);
  @autoreleasepool {
    // An exception that crossed libdispatch would end the process.
    try {
      encode_launches(work);
    } catch (...) {
      work.failure = std::current_exception();
    }
  }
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

void encode(c10::ArrayRef<at::Tensor> operands, c10::IntArrayRef program) {
  // The current stream belongs to the calling thread, so it is asked for here and every time.
  Work work{at::mps::getCurrentMPSStream(), {}, {}, nullptr};
  for (const at::Tensor& operand : operands) work.bindings.push_back(binding_of(operand));
  while (!program.empty()) work.launches.push_back(take_launch(program, work.bindings));
  dispatch_sync_f(work.stream->queue(), &work, run_on_queue);
  if (work.failure) std::rethrow_exception(work.failure);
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
