// Runs a compiled kernel on the CPU, one fiber to a thread. It needs no sanitizer and no process
// of its own. Calls from several threads take turns.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum MetalSimSchedule { kMetalSimForward = 0, kMetalSimReverse = 1 };

// Runs `groups` threadgroups of `threads` threads of the kernel library at the path `library`.
// Buffer i is the `lengths[i]` bytes at `pointers[i]`; a null pointer leaves it unbound.
// Returns null, or a report of the fault that lasts until this thread's next call.
const char* metal_sim_launch(const char* library,
                             void* const* pointers,
                             const uint64_t* lengths,
                             uint32_t buffer_count,
                             const uint32_t groups[3],
                             const uint32_t threads[3],
                             enum MetalSimSchedule schedule);

// Bit i is set if the kernel declares buffer i without const. Zero if the library does not load.
uint32_t metal_sim_writable_buffers(const char* library);

#ifdef __cplusplus
}
#endif
