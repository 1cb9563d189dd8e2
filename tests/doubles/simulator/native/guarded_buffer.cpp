#include "guarded_buffer.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace metal_sim {
namespace {

// Address space is free, and this much catches an offset that wrapped at 32 bits.
constexpr uint64_t kGuardBytes = uint64_t{4} << 30;

void require(bool succeeded, const char* what) {
  if (succeeded) return;
  std::perror(what);
  std::_Exit(1);
}

template <typename Span>
void join(std::vector<Span>& spans, uint64_t begin, uint64_t end) {
  if (!spans.empty() && begin <= spans.back().end) {
    spans.back().end = end;
  } else {
    spans.push_back({begin, end});
  }
}

void* pointer(uint64_t address) {
  return reinterpret_cast<void*>(address);
}

}  // namespace

GuardedBuffer::GuardedBuffer(std::vector<uint64_t> run_offsets,
                             uint64_t run_bytes,
                             uint64_t misalignment)
    : run_offsets_(std::move(run_offsets)),
      run_bytes_(run_bytes),
      extent_(run_offsets_.empty() ? 0 : run_offsets_.back() + run_bytes),
      block_bytes_(extent_ + 2 * kGuardBytes) {
  block_ = static_cast<char*>(
      mmap(nullptr, block_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  require(block_ != MAP_FAILED, "cannot reserve a buffer");
  data_ = block_ + kGuardBytes + misalignment;

  // Only the pages under a run are opened and poisoned, so a gap of gigabytes costs nothing.
  const uint64_t page = sysconf(_SC_PAGESIZE);
  for (uint64_t offset : run_offsets_) {
    const uint64_t begin = reinterpret_cast<uint64_t>(data_) + offset, end = begin + run_bytes;
    join(spans_, begin, end);
    join(pages_, begin / page * page, (end + page - 1) / page * page);
  }
  for (auto [begin, end] : pages_) {
    require(mprotect(pointer(begin), end - begin, PROT_READ | PROT_WRITE) == 0,
            "cannot map a buffer");
    __asan_poison_memory_region(pointer(begin), end - begin);
  }
  for (auto [begin, end] : spans_) {
    __asan_unpoison_memory_region(pointer(begin), end - begin);
    has_blind_spots_ |= begin % 8 != 0;
  }
}

GuardedBuffer::~GuardedBuffer() {
  for (auto [begin, end] : pages_) __asan_unpoison_memory_region(pointer(begin), end - begin);
  munmap(block_, block_bytes_);
}

void GuardedBuffer::forbid_writes() {
  for (auto [begin, end] : pages_) {
    require(mprotect(pointer(begin), end - begin, PROT_READ) == 0, "cannot protect a buffer");
  }
}

bool GuardedBuffer::holds(uintptr_t address, uint64_t bytes) const {
  auto span = std::partition_point(spans_.begin(), spans_.end(),
                                   [&](const Span& span) { return span.end <= address; });
  return span != spans_.end() && span->begin <= address && address + bytes <= span->end;
}

}  // namespace metal_sim
