// Q4_0: a half scale d, then 16 bytes. Byte j holds value j in its low nibble and value j + 16 in
// its high one. A value is (code - 8) * d.
#include "decoder.h"
#include "slice.h"

struct Q4_0 {
  using Codebook = NoCodebook;
  enum : uint { BLOCK_BYTES = 18, SLICE_VALUES = 16 };

  template <bool WIDE>
  static void decode(PackedRow<WIDE> row, uint group, uint run, thread float* values) {
    const device ushort* block = block_at<BLOCK_BYTES>(row, group);
    const device ushort* codes = block + 1 + 4 * (run % 2);
    const float scale = half_bits_to_float(block[0]);
    UNROLL for (uint i = 0; i < 4; ++i) {
      const uint pair = uint(codes[i]) >> (4 * (run / 2));
      values[2 * i] = centred_code(pair, 0xFu, 0, 8.0f) * scale;
      values[2 * i + 1] = centred_code(pair, 0xFu, 8, 8.0f) * scale;
    }
  }

  // A slice is eight bytes of codes: a run of low nibbles and a run of high ones.
  using Activations = Slice<SLICE_VALUES>;

  static uint position(uint i) { return 8 * (i % 2) + 4 * (i / 8); }

  template <typename T>
  static Activations prepare(const device T* x, uint slice) {
    return prepare_two_runs<Q4_0>(x, slice / 2 * GROUP_VALUES + slice % 2 * RUN_VALUES, 16);
  }

  static float dot(PackedRow<true> row, uint slice, const thread Activations& x) {
    const device ushort* block = block_at<BLOCK_BYTES>(row, slice / 2);
    const device ushort* codes = block + 1 + 4 * (slice % 2);
    float sum = -8.0f * x.sum;
    UNROLL for (uint i = 0; i < SLICE_VALUES; ++i) {
      const uint masked = uint(codes[i % 8 / 2]) & (0xFu << position(i));
      sum = fma(masked_to_float(masked), x.values[i], sum);
    }
    return lower(sum * half_bits_to_float(block[0]), x.unit);
  }
};
