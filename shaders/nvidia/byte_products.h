// portable/byte_products.h on NVIDIA's integer tensor cores, which take the bytes as they are. A
// query becomes 32-bit fixed point, and each of its four signed digits is a column.
#include "run.h"

constant constexpr bool HAS_BYTE_PRODUCTS = true;

template <uint SIZE, uint HEADS, uint SIMDGROUPS>
struct ByteProducts {
  // Four lanes take 64 bytes of a row a step, and a simdgroup takes TILES x 16 rows at a time.
  enum : uint { STEPS = (SIZE + 63) / 64, TILES = STEPS <= 2 ? 2 : 1 };

  static void add(int* sums, uint4 top, uint4 bottom, const uint* digits) {
    UNROLL for (uint i = 0; i < 4; i += 2) {
      asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
          : "r"(top[i]), "r"(bottom[i]), "r"(top[i + 1]), "r"(bottom[i + 1]), "r"(digits[i]),
            "r"(digits[i + 1]));
    }
  }

  // products[row * HEADS + head], as if by `masked_to_float` and the query's lift. `query` is that
  // of head lane / 8, and `largest` the largest of its magnitudes.
  static void multiply(const uchar* rows,
                       uint count,
                       const float* query,
                       float largest,
                       float* products,
                       uint simdgroup,
                       uint lane) {
    const float power = as_type<float>(as_type<uint>(max(largest, 0x1p-90f)) & 0x7F800000u);
    const float unit = power / choose_lift<false, 1>(&largest).unit * 0x1p-52f;
    const float own_unit = __shfl_sync(WHOLE_WARP, unit, lane % 4 * 8);
    const float gain = 0x1p29f / power;
    uint digits[2][STEPS][4] = {};
    float values[STEPS * 16] = {};
    UNROLL for (uint i = 0; i < STEPS * 16; i += RUN_VALUES) {
      const uint k = i / 16 * 64 + lane % 4 * 16 + i % 16;
      if (SIZE % 64 == 0 || k < SIZE) widen(read_run<true>(query, k, SIZE), values + i);
    }
    UNROLL for (uint i = 0; i < STEPS * 16; ++i) {
      const int fixed = __float2int_rn(values[i] * gain);
      const uint signed_bytes = ((uint(fixed) + 0x808080u) ^ 0x808080u) >> (lane / 4 % 2 * 8);
      UNROLL for (uint pair = 0; pair < 2; ++pair) {
        digits[pair][i / 16][i % 16 / 4] |= (signed_bytes >> (16 * pair) & 255u) << (i % 4 * 8);
      }
    }

    for (uint first = simdgroup * TILES * 16; first < count; first += SIMDGROUPS * TILES * 16) {
      uint4 codes[2 * TILES][STEPS];
      UNROLL for (uint r = 0; r < 2 * TILES; ++r) {
        const uchar* row = rows + min(first + 8 * r + lane / 4, count - 1) * SIZE;
        UNROLL for (uint s = 0; s < STEPS; ++s) {
          codes[r][s] =
              *reinterpret_cast<const uint4*>(row + min(s * 64 + lane % 4 * 16, SIZE - 16));
        }
      }
      UNROLL for (uint t = 0; t < TILES; ++t) {
        int low[4] = {};
        int high[4] = {};
        UNROLL for (uint s = 0; s < STEPS; ++s) {
          add(low, codes[2 * t][s], codes[2 * t + 1][s], digits[0][s]);
          add(high, codes[2 * t][s], codes[2 * t + 1][s], digits[1][s]);
        }
        UNROLL for (uint r = 0; r < 2; ++r) {
          const uint row = first + 16 * t + 8 * r + lane / 4;
          float sum = fma(float(high[2 * r + 1]), 256.0f, float(high[2 * r]));
          sum = fma(fma(sum, 256.0f, float(low[2 * r + 1])), 256.0f, float(low[2 * r]));
          if (lane % 4 < HEADS) products[row * HEADS + lane % 4] = sum * own_unit;
        }
      }
    }
  }
};
