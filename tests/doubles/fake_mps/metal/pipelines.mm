#include "pipelines.h"

#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "../../simulator/native/kernel_abi.h"
#include "device.h"

namespace fake_mps {
namespace {

// What Python makes of one source. Kernels are never freed: pending work points to them.
struct Compilation {
  std::vector<const Kernel*> kernels;
  std::optional<std::string> error;
  bool finished = false;
};

void (*compile_in_python)(const char* source, Compilation* result);

// Until it is asked for more, this device compiles one source at a time.
std::atomic<bool> compiles_side_by_side{false};
std::mutex only_compiler;

bool holds_the_gil() {
  return reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Check"))();
}

uint32_t declared_slots(const char* path) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* get_bindings = library ? dlsym(library, "metal_sim_get_bindings") : nullptr;
  if (!get_bindings) breach(std::string("cannot load a kernel: ") + dlerror());
  metal_sim::Binding bindings[metal_sim::kMaxBuffers] = {};
  reinterpret_cast<void (*)(metal_sim::Binding*)>(get_bindings)(bindings);
  uint32_t slots = 0;
  for (unsigned slot = 0; slot < metal_sim::kMaxBuffers; ++slot) {
    slots |= uint32_t{bindings[slot].declared} << slot;
  }
  return slots;
}

}  // namespace

extern "C" {

void fake_mps_set_compiler(decltype(compile_in_python) compiler) {
  compile_in_python = compiler;
}

void fake_mps_count_compile() {
  ++fake_mps_counters.compiles;
}

const Kernel* fake_mps_load_kernel(const char* name, const char* library, uint64_t most_threads) {
  return new Kernel{name, library, declared_slots(library), most_threads};
}

void fake_mps_finish_compilation(Compilation* result,
                                 const Kernel* const* kernels,
                                 size_t count,
                                 const char* error) {
  result->kernels.assign(kernels, kernels + count);
  if (error) result->error = error;
  result->finished = true;
}

}  // extern "C"
}  // namespace fake_mps

@implementation MTLCompileOptions
- (void)setLanguageVersion:(MTLLanguageVersion)version {
  language_version = version;
}

- (void)setFastMathEnabled:(BOOL)enabled {
  safe_maths = !enabled;
}
@end

@interface FakeFunction : NSObject <MTLFunction> {
 @public
  const fake_mps::Kernel* kernel;
}
@end

@implementation FakeFunction
@end

@interface FakeLibrary : NSObject <MTLLibrary> {
 @public
  std::vector<const fake_mps::Kernel*>* kernels;
}
@end

@implementation FakeLibrary
- (id<MTLFunction>)newFunctionWithName:(NSString*)name {
  for (const fake_mps::Kernel* kernel : *kernels) {
    if (kernel->name != [name UTF8String]) continue;
    FakeFunction* function = [FakeFunction new];
    function->kernel = kernel;
    return function;
  }
  return nil;
}

- (void)dealloc {
  delete kernels;
  [super dealloc];
}
@end

@implementation FakePipeline
- (NSUInteger)maxTotalThreadsPerThreadgroup {
  return kernel->most_threads;
}

- (NSUInteger)threadExecutionWidth {
  return metal_sim::kLanes;
}
@end

@implementation FakeDevice
- (NSString*)name {
  return [NSString stringWithUTF8String:"Fake Metal device"];
}

- (void)setShouldMaximizeConcurrentCompilation:(BOOL)should {
  fake_mps::compiles_side_by_side = should;
}

- (id<MTLLibrary>)newLibraryWithSource:(NSString*)source
                               options:(MTLCompileOptions*)options
                                 error:(NSError**)error {
  if (!options || !options->safe_maths || options->language_version < MTLLanguageVersion3_1) {
    fake_mps::breach("shaders must be compiled as Metal 3.1 or later, with safe maths");
  }
  const bool has_tensors =
      std::string([source UTF8String]).find("<metal_tensor>") != std::string::npos;
  if (has_tensors != (options->language_version >= (4 << 16))) {
    fake_mps::breach("Metal 4 is for the shaders that use tensors, and for no others");
  }
  if (fake_mps::holds_the_gil()) fake_mps::breach("compiling under the GIL stops other threads");
  std::unique_lock<std::mutex> turn(fake_mps::only_compiler, std::defer_lock);
  if (!fake_mps::compiles_side_by_side) turn.lock();
  fake_mps::Compilation result;
  fake_mps::compile_in_python([source UTF8String], &result);
  if (!result.finished) fake_mps::breach("the compiler raised an exception of its own");
  if (result.error) {
    if (error) *error = [NSError saying:result.error->c_str() code:0];
    return nil;
  }
  FakeLibrary* library = [FakeLibrary new];
  library->kernels = new std::vector(std::move(result.kernels));
  return library;
}

- (id<MTLComputePipelineState>)newComputePipelineStateWithFunction:(id<MTLFunction>)function
                                                             error:(NSError**)error {
  if (!function) fake_mps::breach("a pipeline was asked for with no function");
  FakePipeline* pipeline = [FakePipeline new];
  // Through a message, so that a function that was released shows.
  pipeline->kernel = static_cast<FakeFunction*>([[function retain] autorelease])->kernel;
  return pipeline;
}
@end
