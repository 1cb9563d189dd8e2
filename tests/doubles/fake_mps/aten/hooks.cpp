// Makes torch believe in one MPS device, and no other accelerator.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <new>

#include "../metal/device.h"

namespace fake_mps {
namespace {

struct Hooks : at::MPSHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasMPS() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool isOnMacOSorNewer(unsigned major, unsigned minor) const override {
    return major < 15 || (major == 15 && minor == 0);
  }
  void deviceSynchronize() const override { commit_and_wait(); }
  void emptyCache() const override { empty_buffer_pool(); }
  size_t getCurrentAllocatedMemory() const override { return taken_bytes(); }
  size_t getDriverAllocatedMemory() const override { return taken_bytes(); }
  size_t getRecommendedMaxMemory() const override { return size_t{16} << 30; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  // Random ops run on the CPU.
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

// With one stream that runs in order, an event needs no state: the host waits for everything.
struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<c10::kMPS> {
  c10::Device getDevice() const override { return {c10::kMPS, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override {
    commit_and_wait();
    return true;
  }
  void synchronizeEvent(void*) const override { commit_and_wait(); }
  void synchronizeStream(const c10::Stream&) const override { commit_and_wait(); }
  void synchronizeDevice(c10::DeviceIndex) const override { commit_and_wait(); }
};

C10_REGISTER_GUARD_IMPL(MPS, DeviceGuard)

// Torch consults its registry only at the first question about MPS, which may have been asked
// already. So the answer that it keeps is replaced where it lies.
[[gnu::constructor]] void replace_hooks() {
  static_assert(sizeof(Hooks) == sizeof(at::MPSHooksInterface));
  new (const_cast<at::MPSHooksInterface*>(&at::detail::getMPSHooks())) Hooks;
  // Torch allows one kind of accelerator, and pip's usual build for Linux has CUDA.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) at::CUDAHooksInterface;
}

}  // namespace
}  // namespace fake_mps
