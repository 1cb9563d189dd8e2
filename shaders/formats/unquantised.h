// F16 and BF16: the values themselves, in rows of any width.
#include "decoder.h"

template <typename Stored>
struct Unquantised {
  using Codebook = NoCodebook;

  template <bool WIDE>
  INLINE static void decode(PackedRow<WIDE> row, uint group, uint run, thread float* values) {
    const device Stored* stored = reinterpret_cast<const device Stored*>(row.bytes);
    widen(read_run<WIDE>(stored, group * GROUP_VALUES + run * RUN_VALUES, row.width), values);
  }

  template <bool WIDE>
  INLINE static void decode_quad(PackedRow<WIDE> row, uint quad, thread float* values) {
    read_quad<WIDE>(reinterpret_cast<const device Stored*>(row.bytes), quad, row.width, values);
  }
};
