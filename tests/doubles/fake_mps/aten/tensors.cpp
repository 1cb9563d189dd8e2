// The ops that make, view and resize "mps" tensors. None of them waits, unless a storage grows.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cstring>

#include "../metal/device.h"

namespace fake_mps {
namespace {

// As on a Mac, the data pointer is the buffer object, and there is none for zero bytes.
struct BufferAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t length) override {
    const c10::Device device(c10::kMPS, 0);
    if (length == 0) return {nullptr, device};
    void* buffer = take_buffer(length);
    return {buffer, buffer, give_back_buffer, device};
  }

  void copy_data(void* to, const void* from, size_t length) const override {
    commit_and_wait();
    std::memcpy(contents_of(to), contents_of(const_cast<void*>(from)), length);
  }
};

BufferAllocator& allocator = *new BufferAllocator;
constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::MPS);

at::ScalarType supported(std::optional<at::ScalarType> asked) {
  const at::ScalarType dtype = c10::dtype_or_default(asked);
  TORCH_CHECK_TYPE(dtype != at::kDouble && dtype != at::kComplexDouble, "MPS has no float64");
  return dtype;
}

at::Tensor empty(c10::IntArrayRef shape,
                 std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>,
                 std::optional<at::Device>,
                 std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(shape, &allocator, kDeviceKeys, supported(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef shape,
                         c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>,
                         std::optional<at::Device>,
                         std::optional<bool>) {
  return at::detail::empty_strided_generic(shape, strides, &allocator, kDeviceKeys,
                                           supported(dtype));
}

// For the CPU kernels that touch only sizes and strides, and so serve any device.
void borrow_cpu_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// The CPU's way to grow a storage would copy from the data pointer.
void grow(const c10::Storage& storage, size_t length) {
  if (length <= storage.nbytes()) return;
  c10::DataPtr larger = allocator.allocate(length);
  if (storage.data()) allocator.copy_data(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(length);
}

void resize(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 3);
  const at::Tensor& self = arguments[0].toTensor();
  const auto shape = arguments[1].toDimVector();
  if (self.sizes() != c10::IntArrayRef(shape)) {
    grow(self.storage(),
         at::detail::computeStorageNbytesContiguous(shape, self.itemsize(), self.storage_offset()));
  }
  borrow_cpu_kernel(op, stack);
}

void set_storage(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 5);
  const size_t item = arguments[0].toTensor().itemsize(), offset = arguments[2].toInt();
  const auto shape = arguments[3].toDimVector(), strides = arguments[4].toDimVector();
  grow(arguments[1].toStorage(),
       strides.empty() ? at::detail::computeStorageNbytesContiguous(shape, item, offset)
                       : at::detail::computeStorageNbytes(shape, strides, item, offset));
  borrow_cpu_kernel(op, stack);
}

TORCH_LIBRARY_IMPL(aten, MPS, library) {
  using torch::CppFunction;
  c10::SetAllocator(c10::kMPS, &allocator);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("resize_", CppFunction::makeFromBoxedFunction<&resize>());
  library.impl("set_.source_Storage_storage_offset",
               CppFunction::makeFromBoxedFunction<&set_storage>());
  for (const char* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
        "set_.source_Storage", "set_.source_Tensor", "is_set_to"}) {
    library.impl(name, CppFunction::makeFromBoxedFunction<&borrow_cpu_kernel>());
  }
}

}  // namespace
}  // namespace fake_mps
