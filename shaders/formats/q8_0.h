// Q8_0: a half scale d, then 32 signed bytes. A value is code * d.
#include "decoder.h"
#include "slice.h"

struct Q8_0 {
  using Codebook = NoCodebook;
  enum : uint { BLOCK_BYTES = 34, SLICE_VALUES = 16 };

  static uint position(uint i) { return 8 * (i % 2); }

  // Flipping the sign bit gives code + 128, which a mask alone can pick out.
  static uint unsigned_pair(const device ushort* codes, uint i) {
    return uint(codes[i / 2]) ^ 0x8080u;
  }

  template <bool WIDE>
  static void decode(PackedRow<WIDE> row, uint group, uint run, thread float* values) {
    const device ushort* block = block_at<BLOCK_BYTES>(row, group);
    const device ushort* codes = block + 1 + 4 * run;
    const float scale = half_bits_to_float(block[0]);
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
      values[i] = centred_code(unsigned_pair(codes, i), 0xFFu, position(i), 128.0f) * scale;
    }
  }

  using Activations = Slice<SLICE_VALUES>;

  template <typename T>
  static Activations prepare(const device T* x, uint slice) {
    return prepare_two_runs<Q8_0>(x, slice * SLICE_VALUES, RUN_VALUES);
  }

  static float dot(PackedRow<true> row, uint slice, const thread Activations& x) {
    const device ushort* block = block_at<BLOCK_BYTES>(row, slice / 2);
    const device ushort* codes = block + 1 + 8 * (slice % 2);
    float sum = -128.0f * x.sum;
    UNROLL for (uint i = 0; i < SLICE_VALUES; ++i) {
      const uint masked = unsigned_pair(codes, i) & (0xFFu << position(i));
      sum = fma(masked_to_float(masked), x.values[i], sum);
    }
    return lower(sum * half_bits_to_float(block[0]), x.unit);
  }
};
