// portable/matrix_tile.h on NVIDIA's tensor cores. Every instruction here takes 32 bytes of K from
// each row, so one body serves half, bfloat and float (as tf32).
#include "common.h"

// Four blocks of 8 rows x 16 bytes. Each lane names one row and receives a word of each block.
template <bool TRANSPOSE = false, typename Element>
inline void load_blocks(uint* words, const Element* row) {
#define LOAD(how)                                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
               : "r"(uint(__cvta_generic_to_shared(row))))
  if (TRANSPOSE) LOAD(".trans");
  if (!TRANSPOSE) LOAD("");
#undef LOAD
  if (is_same_v<Element, float>) {
    // Left alone, the tensor cores would truncate to tf32, which biases every sum.
    UNROLL for (uint i = 0; i < 4; ++i) {
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(words[i]) : "f"(as_type<float>(words[i])));
    }
  }
}

template <typename Element>
inline void multiply_blocks(float* sums, const uint* left, const uint* right) {
#define MMA(shape, type)                                                     \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if (is_same_v<Element, half>) MMA("m16n8k16", "f16");
  if (is_same_v<Element, bfloat>) MMA("m16n8k16", "bf16");
  if (is_same_v<Element, float>) MMA("m16n8k8", "tf32");
#undef MMA
}

template <typename Element, uint TOKENS, uint ROWS>
struct MatrixTile {
  static_assert(TOKENS % 16 == 0 && ROWS % 16 == 0, "operands are loaded 16 rows at a time");

  struct Sums {
    float parts[TOKENS / 16][ROWS / 8][4];
  };

  static void clear(Sums& sums) { sums = {}; }

  template <uint DEPTH, uint STRIDE, uint PITCH = STRIDE, bool BY_DEPTH = false>
  static void multiply_add(
      Sums& sums, const Element* x, const Element* weights, uint live, uint lane) {
    if (live == 0) return;
    constexpr uint BLOCK = 16 / sizeof(Element);
    x += lane % 16 * STRIDE + lane / 16 * BLOCK;
    weights += BY_DEPTH ? lane % 16 * PITCH + lane / 16 * BLOCK
                        : (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * BLOCK;
    UNROLL for (uint k = 0; k < DEPTH; k += 2 * BLOCK) {
      uint right[ROWS / 16][4];
      UNROLL for (uint r = 0; r < ROWS / 16; ++r) {
        load_blocks<BY_DEPTH>(right[r],
                              weights + (BY_DEPTH ? k * PITCH + 16 * r : 16 * r * PITCH + k));
      }
      UNROLL for (uint t = 0; t < TOKENS / 16; ++t) {
        if (t > 0 && 16 * t >= live) continue;
        uint left[4];
        load_blocks(left, x + 16 * t * STRIDE + k);
        UNROLL for (uint r = 0; r < ROWS / 8; ++r) {
          multiply_blocks<Element>(sums.parts[t][r], left, right[r / 2] + 2 * (r % 2));
        }
      }
    }
  }

  static void scale(Sums& sums, const float* diagonals, uint lane) {
    UNROLL for (uint t = 0; t < TOKENS / 8; ++t) {
      const float factor = diagonals[64 * t + lane / 4 * 9];
      UNROLL for (uint i = 0; i < ROWS / 4; ++i)
        sums.parts[t / 2][i / 2][t % 2 * 2 + i % 2] *= factor;
    }
  }

  template <uint STRIDE>
  static void store_strip(Sums& sums, uint strip, float* out, uint lane) {
    out += lane / 4 * STRIDE + lane % 4 * 2;
    UNROLL for (uint r = 0; r < ROWS / 8; ++r) {
      out[8 * r] = sums.parts[strip / 2][r][strip % 2 * 2];
      out[8 * r + 1] = sums.parts[strip / 2][r][strip % 2 * 2 + 1];
    }
  }
};
