// IQ4_XS needs all that the decoder interface offers: 256-value blocks, scales by group, and a
// codebook. A block is a half d, 16 high scale bits, four bytes of low ones, and 128 of codes.
#include "decoder.h"

constant int LEVELS[16] = {LEVELS_FROM_GGUF};

struct IQ4_XS {
  struct Codebook {
    enum : uint { WORDS = 16 };
    static uint word(uint index) { return as_type<uint>(float(LEVELS[index])); }
  };

  template <bool WIDE>
  static void decode(PackedRow<WIDE> row, uint group, uint run, thread float* values) {
    const device ushort* block = block_at<136>(row, group / 8);
    const uint part = group % 8;
    const uint low = uint(block[2 + part / 4]) >> (4 * (part % 4)) & 15u;
    const uint high = uint(block[1]) >> (2 * part) & 3u;
    const float scale = half_bits_to_float(block[0]) * (float(low | high << 4) - 32.0f);
    const device ushort* codes = block + 4 + 8 * part + 4 * (run % 2);
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
      const uint code = uint(codes[i / 2]) >> (8 * (i % 2) + 4 * (run / 2)) & 15u;
      values[i] = scale * as_type<float>(uint(row.codebook[code]));
    }
  }
};
