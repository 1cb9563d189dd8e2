// Decoders read a few bytes at a time, which is slow from device memory. So each simdgroup copies
// its rows' packed bytes to threadgroup memory, a step ahead, and never waits for another
// simdgroup. A lane serves row lane / 4 of every eight.
#include "tile_shape.h"

// STEP_BYTES is the size of Shape::DEPTH packed values, and a row is whole steps. A step of a row
// has ROW_WORDS of threadgroup memory.
template <uint STEP_BYTES, uint ROW_WORDS, typename Shape>
struct PackedStage {
  static_assert(16 * ROW_WORDS >= STEP_BYTES + 15, "a copy starts at the aligned address before");
  enum : uint {
    OWN_ROWS = Shape::SIMD_ROWS / 8,
    STAGE_WORDS = Shape::SIMD_ROWS * ROW_WORDS,
    WORDS = 2 * STAGE_WORDS,
  };

  PackedRow<true> rows[OWN_ROWS];
  uint4* stages;
  uint lane;

  template <typename Places>
  PackedStage(const Places& places, uint first_row, uint4* words, uint lane)
      : stages(words + lane / 4 * ROW_WORDS), lane(lane) {
    UNROLL for (uint r = 0; r < OWN_ROWS; ++r) {
      rows[r] = Places::row(places, first_row + 8 * r + lane / 4);
    }
  }

  uint misalignment(uint r, uint step) const {
    return (uint(reinterpret_cast<ulong>(rows[r].bytes)) + step * (STEP_BYTES % 16)) % 16;
  }

  // Starts to copy a step, if it is before the end.
  void fetch(uint stage, uint step, uint end_step) const {
    const bool is_last = (step + 1) * Shape::DEPTH == rows[0].width;
    UNROLL for (uint r = 0; r < OWN_ROWS; ++r) {
      if (step >= end_step) break;
      const uint skipped = misalignment(r, step);
      const uchar* from = rows[r].bytes + step * STEP_BYTES - skipped + lane % 4 * 16;
      uint4* words = stages + stage * STAGE_WORDS + 8 * r * ROW_WORDS + lane % 4;
      uchar* to = reinterpret_cast<uchar*>(words);
      UNROLL for (uint i = 0; i < 16 * ROW_WORDS; i += 64) {
        const int left = i + 64 <= STEP_BYTES ? 16 : int(skipped + STEP_BYTES - i - lane % 4 * 16);
        if (left <= 0) continue;
        if (left < 16 && is_last) {
          // A whole word would reach past the row, which may end the tensor.
          _Pragma("unroll 1") for (int j = 0; j < left; ++j) {
            to[i + j] = from[i + j];
          }
          continue;
        }
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(
                         uint(__cvta_generic_to_shared(to + i))),
                     "l"(from + i)
                     : "memory");
      }
    }
    asm volatile("cp.async.commit_group;");
  }

  // Waits for the fetch before the last one, and gives its step as rows of their own.
  void await(uint stage, uint step, PackedRow<true>* copies) const {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    simdgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (uint r = 0; r < OWN_ROWS; ++r) {
      const uint4* words = stages + stage * STAGE_WORDS + 8 * r * ROW_WORDS;
      const uchar* bytes = reinterpret_cast<const uchar*>(words) + misalignment(r, step);
      copies[r] = {bytes, rows[r].width, rows[r].codebook, rows[r].bytes};
    }
  }
};
