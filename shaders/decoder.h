// What kernels ask of a format. A decoder is a struct in formats/ with:
//
//   using Codebook = ...;
//       NoCodebook, a CodebookOf or the like. Kernels copy its WORDS words into threadgroup memory,
//       where they are found at `row.codebook`.
//
//   template <bool WIDE>
//   static void decode(PackedRow<WIDE> row, uint group, uint run, thread float* values);
//       The eight values from k = 32 * group + 8 * run, equal to ggml's bit for bit. Kernels ask
//       for several runs of one group together, so the compiler reads the group's scales once.
//   template <bool WIDE>
//   static void decode_quad(PackedRow<WIDE> row, uint quad, thread float* values);
//       The four values from k = 4 * quad.
//
// and, for a block format, whose one token is multiplied faster than by decoding:
//
//   using Slice = SliceShape<...>;
//   enum { SLICE_VALUES = ... };
//       A row is cut into slices, in whatever order suits its bytes. A lane takes one at a time.
//   using Activations = ...;
//   template <bool ARE_HALVES>
//   static Activations prepare(PackedRow<true> any_row, const thread float* x, uint slice);
//   static float dot(PackedRow<true> row, uint slice, const thread Activations& x);
//
// codes.h makes all of this from a description of the block, and half_codes.h a cheaper form of it.
#include "run.h"

template <bool WIDE>
struct PackedRow {
  const device uchar* bytes;
  uint width;
  const threadgroup uint* codebook;
  // Null, unless `bytes` is a copy of a part of the row that starts here.
  const device uchar* original;
};

struct NoCodebook {
  enum : uint { WORDS = 0 };
  INLINE static uint word(uint) { return 0; }
};

// A Table comes from the header codebooks/NAME.h, which _plan/source.py writes. One that is too
// large to copy is read where it is.
template <typename Table>
struct CodebookOf {
  enum : uint {
    ENTRIES = Table::ENTRIES,
    ZERO = Table::ZERO,
    WORDS = Table::WORDS <= MOST_CODEBOOK_WORDS ? uint(Table::WORDS) : 0u,
  };
  INLINE static uint word(uint index) { return Table::word(index); }

  template <bool WIDE>
  INLINE static uint look_up(PackedRow<WIDE> row, uint index) {
    return WORDS == 0 ? word(index) : uint(row.codebook[index]);
  }
};

// Every thread of the threadgroup must call this before it decodes.
template <typename Codebook, uint THREADS>
INLINE void stage_codebook(threadgroup uint* codebook, uint thread_index) {
  if (Codebook::WORDS == 0) return;
  for (uint i = thread_index; i < Codebook::WORDS; i += THREADS) codebook[i] = Codebook::word(i);
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
