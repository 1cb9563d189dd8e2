#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace fake_mps {
namespace {

constexpr size_t kGuardBytes = 1 << 20;
constexpr size_t kLeadingCanaryBytes = 64;
constexpr size_t kBufferAlignment = 16;
constexpr char kCanary = 0x5A;

size_t round_up(size_t bytes, size_t multiple) {
  return (bytes + multiple - 1) / multiple * multiple;
}

bool all_canaries(const char* begin, const char* end) {
  return std::all_of(begin, end, [](char byte) { return byte == kCanary; });
}

}  // namespace

Memory::Memory(size_t length) : length_(length) {
  const size_t aligned = round_up(length, kBufferAlignment);
  open_bytes_ = round_up(kLeadingCanaryBytes + aligned, sysconf(_SC_PAGESIZE));
  void* block = mmap(nullptr, open_bytes_ + 2 * kGuardBytes, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) throw std::bad_alloc();
  open_pages_ = static_cast<char*>(block) + kGuardBytes;
  if (mprotect(open_pages_, open_bytes_, PROT_READ | PROT_WRITE) != 0) {
    munmap(block, open_bytes_ + 2 * kGuardBytes);
    throw std::bad_alloc();
  }
  data_ = open_pages_ + open_bytes_ - aligned;
  std::fill(data_ - kLeadingCanaryBytes, data_, kCanary);
  std::fill(data_ + length, data_ + aligned, kCanary);
}

Memory::~Memory() {
  munmap(open_pages_ - kGuardBytes, open_bytes_ + 2 * kGuardBytes);
}

bool Memory::canaries_intact() const {
  return all_canaries(data_ - kLeadingCanaryBytes, data_) &&
         all_canaries(data_ + length_, open_pages_ + open_bytes_);
}

}  // namespace fake_mps
