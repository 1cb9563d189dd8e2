// tiled.h for NVIDIA's tensor cores with no decoded tile: each lane decodes a slice straight into
// its part of an operand. K may be taken in any order, so the lanes' slices need no rearranging.
#include "nvidia/fragment_sums.h"
#include "nvidia/fragments.h"
#include "nvidia/matrix_tile.h"
#include "nvidia/packed_stage.h"

template <uint STEP_BYTES, uint ROW_WORDS>
struct DirectFragments {};

template <uint STEP_BYTES, uint ROW_WORDS, typename Shape>
struct TiledProduct<DirectFragments<STEP_BYTES, ROW_WORDS>, Shape> {
  using Format = typename Shape::Format;
  using Slice = typename Format::Slice;
  using T = typename Shape::T;
  using Weights = PackedStage<STEP_BYTES, ROW_WORDS, Shape>;
  using Held = FragmentSums<Shape>;
  static_assert(sizeof(T) == 2, "a word holds two values");
  enum : uint {
    OWN_ROWS = Weights::OWN_ROWS,
    // A lane serves token lane / 4 of every eight.
    OWN_TOKENS = Shape::SIMD_TOKENS / 8,
    STEP_SLICES = Shape::DEPTH / Format::SLICE_VALUES,
    STRIP_STRIDE = Held::STRIP_STRIDE,
    OWN_WORDS = uint(Weights::WORDS) > Held::WORDS ? uint(Weights::WORDS) : uint(Held::WORDS),
    STAGING_WORDS = Shape::SIMDGROUPS * Shape::SHARERS * OWN_WORDS,
  };
  struct Sums {};

  static void add_slice(Held& sums,
                        const PackedRow<true>* rows,
                        const uint4* const* tokens,
                        uint slice) {
    UNROLL for (uint j = 0; j < Slice::RUNS; ++j) {
      uint4 weights[OWN_ROWS];
      UNROLL for (uint r = 0; r < OWN_ROWS; ++r) {
        weights[r] = Fragment<T, Format>::of(rows[r], codes_of(Format(), rows[r], slice, j));
      }
      UNROLL for (uint t = 0; t < OWN_TOKENS; ++t) {
        const uint4 x = tokens[t][Slice::first_run(slice) + Slice::step(j)];
        UNROLL for (uint r = 0; r < OWN_ROWS; r += 2) {
          UNROLL for (uint i = 0; i < 4; i += 2) {
            const uint left[4] = {weights[r][i], weights[r + 1][i], weights[r][i + 1],
                                  weights[r + 1][i + 1]};
            multiply_blocks<T>(sums.parts[r / 2][t], left, x.words + i);
          }
        }
      }
    }
  }

  template <typename Places>
  static void multiply(
      Sums&, const Places& places, Stretch stretch, uint4* staging, uint simdgroup, uint lane) {
    const uint tile = simdgroup % Shape::SIMDGROUPS;
    uint4* own_words = staging + simdgroup * OWN_WORDS;
    const Weights weights(places, Shape::first_row(tile), own_words, lane);
    const uint end_step = stretch.end_group / Shape::STEP_GROUPS;
    uint step = stretch.first_group / Shape::STEP_GROUPS + simdgroup / Shape::SIMDGROUPS;
    weights.fetch(0, step, end_step);

    const uint4* tokens[OWN_TOKENS];
    UNROLL for (uint t = 0; t < OWN_TOKENS; ++t) {
      const T* token = Places::token(places, Shape::first_token(tile) + 8 * t + lane / 4);
      tokens[t] = reinterpret_cast<const uint4*>(token + step * Shape::DEPTH);
    }
    Held sums;
    for (uint stage = 0; step < end_step; step += Shape::SHARERS, stage ^= 1) {
      weights.fetch(stage ^ 1, step + Shape::SHARERS, end_step);
      PackedRow<true> rows[OWN_ROWS];
      weights.await(stage, step, rows);
      UNROLL for (uint first = 0; first < STEP_SLICES; first += 4) {
        add_slice(sums, rows, tokens, first + lane % 4);
      }
      UNROLL for (uint t = 0; t < OWN_TOKENS; ++t) {
        tokens[t] += Shape::SHARERS * Shape::DEPTH / RUN_VALUES;
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);
    }
    sums.publish(own_words, lane);
  }

  static const float* strip(Sums&, uint index, uint4* staging, uint simdgroup, uint lane) {
    return Held::template strip<OWN_WORDS>(index, staging, simdgroup, lane);
  }
};
