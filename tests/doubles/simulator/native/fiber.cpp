#include "fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#if defined(__x86_64__)
// Six registers, the address to resume at, and a null return address that ends a backtrace.
constexpr int kFrameWords = 8;
constexpr int kResumeWord = 6;
asm(R"(
  .text
  .globl metal_sim_switch
  .hidden metal_sim_switch
metal_sim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20;
constexpr int kResumeWord = 1;
asm(R"(
  .text
  .p2align 2
  .globl metal_sim_switch
  .hidden metal_sim_switch
metal_sim_switch:
  stp x29, x30, [sp, -160]!
  stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]
  stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp; str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]
  ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  ldp x29, x2, [sp], 160
  mov x30, xzr
  br x2
)");
#else
#error "The simulator has no context switch for this processor"
#endif

namespace metal_sim {
namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kGuardBytes = 64 << 10;

char* new_stack_top() {
  void* block =
      mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* bottom = static_cast<char*>(block) + kGuardBytes;
  if (block == MAP_FAILED || mprotect(bottom, kStackBytes, PROT_READ | PROT_WRITE) != 0) {
    std::perror("cannot map a fiber's stack");
    std::abort();
  }
  return bottom + kStackBytes;
}

}  // namespace

Context start_fiber(unsigned index, void (*body)()) {
  static std::vector<char*> tops;
  while (tops.size() <= index) tops.push_back(new_stack_top());
  // Staggered, or the frames of all lanes would compete for the same few cache sets.
  void** frame = reinterpret_cast<void**>(tops[index] - index % 32 * 384) - kFrameWords;
  std::fill_n(frame, kFrameWords, nullptr);
  frame[kResumeWord] = reinterpret_cast<void*>(body);
  return frame;
}

}  // namespace metal_sim
