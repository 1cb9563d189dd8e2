// Stacks and a context switch. swapcontext would do, but it makes a system call at every switch.
#pragma once

namespace metal_sim {

// The stack pointer of a suspended fiber. Its registers lie on that stack.
using Context = void*;

// Prepares the stack numbered `index` to call `body`, which must never return.
Context start_fiber(unsigned index, void (*body)());

}  // namespace metal_sim

extern "C" void metal_sim_switch(metal_sim::Context* suspend, metal_sim::Context resume);
