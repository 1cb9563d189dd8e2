// tiled.h for NVIDIA's tensor cores with no decoded tile: each lane decodes a slice straight into
// its part of an operand. K may be taken in any order, so the lanes' slices need no rearranging.
//
// Decoders read a few bytes at a time, which is slow from device memory. So each simdgroup copies
// its rows' packed bytes to threadgroup memory, a step ahead, and never waits for another
// simdgroup.
#include "nvidia/fragments.h"
#include "nvidia/matrix_tile.h"
#include "tile_shape.h"

// STEP_BYTES is the size of DEPTH packed values. A row is whole steps.
template <uint STEP_BYTES>
struct DirectFragments {};

template <uint STEP_BYTES, typename Shape>
struct TiledProduct<DirectFragments<STEP_BYTES>, Shape> {
  using Format = typename Shape::Format;
  using Slice = typename Format::Slice;
  using T = typename Shape::T;
  static_assert(sizeof(T) == 2, "a word holds two values");
  enum : uint {
    // A lane serves row lane / 4 of every eight, and that token of every eight.
    OWN_ROWS = Shape::SIMD_ROWS / 8,
    OWN_TOKENS = Shape::SIMD_TOKENS / 8,
    STEP_SLICES = Shape::DEPTH / Format::SLICE_VALUES,
    // A row is copied from the aligned address before its start. An odd count spreads the banks.
    ROW_WORDS = (STEP_BYTES + 30) / 16 | 1,
    STAGE_WORDS = Shape::SIMD_ROWS * ROW_WORDS,
    STRIP_STRIDE = Shape::SIMD_ROWS + 4,
    SUM_WORDS = Shape::SIMD_TOKENS * STRIP_STRIDE / 4,
    OWN_WORDS = 2 * STAGE_WORDS > SUM_WORDS ? 2 * STAGE_WORDS : SUM_WORDS,
    STAGING_WORDS = Shape::SIMDGROUPS * Shape::SHARERS * OWN_WORDS,
  };
  struct Sums {};

  static uint misalignment(PackedRow<true> row, uint step) {
    return (uint(reinterpret_cast<ulong>(row.bytes)) + step * (STEP_BYTES % 16)) % 16;
  }

  static void copy(uint4* stage, const PackedRow<true>* rows, uint step, uint lane) {
    const bool is_last = (step + 1) * Shape::DEPTH == rows[0].width;
    UNROLL for (uint r = 0; r < OWN_ROWS; ++r) {
      const uchar* start = rows[r].bytes + step * STEP_BYTES;
      const uint skipped = misalignment(rows[r], step);
      uchar* to = reinterpret_cast<uchar*>(stage + (8 * r + lane / 4) * ROW_WORDS + lane % 4);
      UNROLL for (uint i = 0; i < 16 * ROW_WORDS; i += 64) {
        const int left = i + 64 <= STEP_BYTES ? 16 : int(skipped + STEP_BYTES - i - lane % 4 * 16);
        const uchar* from = start - skipped + lane % 4 * 16 + i;
        if (left <= 0) continue;
        if (left < 16 && is_last) {
          // A whole word would reach past the row, which may end the tensor.
          _Pragma("unroll 1") for (int j = 0; j < left; ++j) {
            to[i + j] = from[j];
          }
          continue;
        }
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(
                         uint(__cvta_generic_to_shared(to + i))),
                     "l"(from)
                     : "memory");
      }
    }
  }

  static void add_slice(float (&sums)[OWN_ROWS / 2][OWN_TOKENS][4],
                        const PackedRow<true>* rows,
                        const uint4* const* tokens,
                        uint slice) {
    UNROLL for (uint j = 0; j < Slice::RUNS; ++j) {
      uint4 weights[OWN_ROWS];
      UNROLL for (uint r = 0; r < OWN_ROWS; ++r) {
        weights[r] = Fragment<T, Format>::of(rows[r], slice, j);
      }
      UNROLL for (uint t = 0; t < OWN_TOKENS; ++t) {
        const uint4 x = tokens[t][Slice::first_run(slice) + Slice::step(j)];
        UNROLL for (uint r = 0; r < OWN_ROWS; r += 2) {
          UNROLL for (uint i = 0; i < 4; i += 2) {
            const uint left[4] = {weights[r][i], weights[r + 1][i], weights[r][i + 1],
                                  weights[r + 1][i + 1]};
            multiply_blocks<T>(sums[r / 2][t], left, x.words + i);
          }
        }
      }
    }
  }

  template <typename Places>
  static void multiply(
      Sums&, const Places& places, Stretch stretch, uint4* staging, uint simdgroup, uint lane) {
    const uint tile = simdgroup % Shape::SIMDGROUPS;
    PackedRow<true> rows[OWN_ROWS];
    UNROLL for (uint r = 0; r < OWN_ROWS; ++r) {
      rows[r] = Places::row(places, Shape::first_row(tile) + 8 * r + lane / 4);
    }
    const uint end_step = stretch.end_group / Shape::STEP_GROUPS;
    uint4* stages = staging + simdgroup * OWN_WORDS;
    uint step = stretch.first_group / Shape::STEP_GROUPS + simdgroup / Shape::SIMDGROUPS;
    if (step < end_step) copy(stages, rows, step, lane);
    asm volatile("cp.async.commit_group;");

    const uint4* tokens[OWN_TOKENS];
    UNROLL for (uint t = 0; t < OWN_TOKENS; ++t) {
      const T* token = Places::token(places, Shape::first_token(tile) + 8 * t + lane / 4);
      tokens[t] = reinterpret_cast<const uint4*>(token + step * Shape::DEPTH);
    }
    float sums[OWN_ROWS / 2][OWN_TOKENS][4] = {};
    for (uint stage = 0; step < end_step; step += Shape::SHARERS, stage ^= 1) {
      const uint next = step + Shape::SHARERS;
      if (next < end_step) copy(stages + (stage ^ 1) * STAGE_WORDS, rows, next, lane);
      asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
      simdgroup_barrier(mem_flags::mem_threadgroup);

      PackedRow<true> copies[OWN_ROWS];
      UNROLL for (uint r = 0; r < OWN_ROWS; ++r) {
        const uint4* words = stages + stage * STAGE_WORDS + (8 * r + lane / 4) * ROW_WORDS;
        copies[r] = rows[r];
        copies[r].bytes = reinterpret_cast<const uchar*>(words) + misalignment(rows[r], step);
      }
      UNROLL for (uint first = 0; first < STEP_SLICES; first += 4) {
        add_slice(sums, copies, tokens, first + lane % 4);
      }
      UNROLL for (uint t = 0; t < OWN_TOKENS; ++t) {
        tokens[t] += Shape::SHARERS * Shape::DEPTH / RUN_VALUES;
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);
    }

    float* out = reinterpret_cast<float*>(stages) + lane % 4 * 2 * STRIP_STRIDE + lane / 4;
    UNROLL for (uint r = 0; r < OWN_ROWS; ++r) {
      UNROLL for (uint t = 0; t < 2 * OWN_TOKENS; ++t) {
        out[(t / 2 * 8 + t % 2) * STRIP_STRIDE + 8 * r] = sums[r / 2][t / 2][r % 2 * 2 + t % 2];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // The first sharer adds the others' sums to its own, in a fixed order.
  static const float* strip(Sums&, uint index, uint4* staging, uint simdgroup, uint lane) {
    float* own =
        reinterpret_cast<float*>(staging + simdgroup * OWN_WORDS) + 8 * index * STRIP_STRIDE;
    UNROLL for (uint i = 0; Shape::SHARERS > 1 && i < 8 * Shape::SIMD_ROWS; i += LANES) {
      float* sum =
          own + (i + lane) / Shape::SIMD_ROWS * STRIP_STRIDE + (i + lane) % Shape::SIMD_ROWS;
      UNROLL for (uint s = 1; s < Shape::SHARERS; ++s) {
        *sum += sum[s * Shape::SIMDGROUPS * OWN_WORDS * 4];
      }
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    return own;
  }
};
