// What a compiled kernel and the scheduler know of each other. Kernels include this as C++ for
// OpenCL, with no standard headers, so addresses cross as integers.
#pragma once

namespace metal_sim {

using Word = unsigned long;

enum : unsigned { kLanes = 32, kMaxBuffers = 31 };

// An operation that threads must reach together.
enum class Operation : int {
  kReturn,
  kThreadgroupBarrier,
  kSimdgroupBarrier,
  kSimdSum,
  kSimdMax,
  kSimdShuffleXor,
  kMatrixLoad,
  kMatrixStore,
  kMatrixMultiply,
};

// A line of the shader. It has a type of its own so that no shader can pass one by mistake.
enum class Line : int {};

struct Binding {
  bool declared;
  bool writable;
  Word least_bytes;  // The size of the object, for a parameter that is a reference.
};

// The members are named after Metal's attributes, from which the entry point is generated.
struct Position {
  unsigned threadgroup_position_in_grid[3];
  unsigned thread_position_in_grid[3];
  unsigned thread_position_in_threadgroup[3];
  unsigned thread_index_in_threadgroup;
  unsigned simdgroup_index_in_threadgroup;
  unsigned thread_index_in_simdgroup;
};

// The value that each lane of a simdgroup brought to a simd operation.
struct Exchange {
  alignas(16) unsigned char values[kLanes][16];
  unsigned lanes;
};

}  // namespace metal_sim

// The scheduler's services. Merging two calls of one would hide that they are two call sites.
extern "C" {

[[clang::nomerge]] void metal_sim_barrier(metal_sim::Operation operation,
                                          metal_sim::Line line,
                                          bool orders_threadgroup_memory);

// Waits for the whole simdgroup, and returns the address of an Exchange.
[[clang::nomerge]] metal_sim::Word metal_sim_exchange(metal_sim::Operation operation,
                                                      metal_sim::Line line,
                                                      metal_sim::Word low,
                                                      metal_sim::Word high);

// Requires the same call and arguments of every lane, but does not wait for them: waiting would
// stand in for a barrier that the shader lacks.
[[clang::nomerge]] void metal_sim_uniform(metal_sim::Operation operation,
                                          metal_sim::Line line,
                                          metal_sim::Word first,
                                          metal_sim::Word second);

unsigned metal_sim_lane();

metal_sim::Word metal_sim_threadgroup_array(unsigned index,
                                            metal_sim::Word bytes,
                                            metal_sim::Word alignment);
}
