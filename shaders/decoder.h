// What kernels ask of a format. A decoder is a struct in formats/ with:
//
//   using Codebook = ...;
//       A struct with WORDS and `static uint word(uint index)`. Kernels copy those words into
//       threadgroup memory, where they are found at `row.codebook`.
//
//   template <bool WIDE>
//   static void decode(PackedRow<WIDE> row, uint group, uint run, thread float* values);
//       The eight values from k = 32 * group + 8 * run, equal to ggml's bit for bit. Kernels ask
//       for several runs of one group together, so the compiler reads the group's scales once.
//
// and, where one token can be multiplied faster than by decoding (`_has_dot` in the table):
//
//   enum { SLICE_VALUES = ... };
//       A row is cut into slices, in whatever order suits its bytes. A lane takes one at a time.
//   using Activations = ...;
//   template <typename T> static Activations prepare(const device T* x, uint slice);
//   static float dot(PackedRow<true> row, uint slice, const thread Activations& x);
#include "run.h"

template <bool WIDE>
struct PackedRow {
  const device uchar* bytes;
  uint width;
  const threadgroup uint* codebook;
};

struct NoCodebook {
  enum : uint { WORDS = 0 };
  static uint word(uint) { return 0; }
};

// Every thread of the threadgroup must call this before it decodes.
template <typename Codebook, uint THREADS>
inline void stage_codebook(threadgroup uint* codebook, uint thread_index) {
  if (Codebook::WORDS == 0) return;
  for (uint i = thread_index; i < Codebook::WORDS; i += THREADS) codebook[i] = Codebook::word(i);
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Blocks are only two-byte aligned, so they are read as halfwords.
template <uint BLOCK_BYTES, bool WIDE>
inline const device ushort* block_at(PackedRow<WIDE> row, uint block) {
  return reinterpret_cast<const device ushort*>(row.bytes + block * BLOCK_BYTES);
}

inline float half_bits_to_float(ushort bits) {
  return float(as_type<half>(bits));
}
