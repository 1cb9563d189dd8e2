// The body of every tiled matmul. A threadgroup decodes a tile of weights into threadgroup memory,
// puts a tile of activations beside it, and its simdgroups multiply them on the matrix units.
#include "staging.h"
#include "target/matrix_tile.h"

// With TRANSPOSED the sums run over the matrix's rows, as a gradient's do. The tile's ROWS are then
// some of the matrix's columns, and what the kernel calls the width is its number of rows.
template <bool TRANSPOSED>
struct OnSimdgroups {};
using SimdgroupMatrices = OnSimdgroups<false>;
using TransposedMatrices = OnSimdgroups<true>;

template <bool TRANSPOSED, typename Shape>
struct TiledProduct<OnSimdgroups<TRANSPOSED>, Shape> {
  using Staged = StagedRows<typename Shape::Element, Shape::DEPTH>;
  using Tile = MatrixTile<typename Shape::Element, Shape::SIMD_TOKENS, Shape::SIMD_ROWS>;
  using Sums = typename Tile::Sums;
  using Patch = WeightPatch<Shape, TRANSPOSED>;
  using Weights = WeightStage<Patch>;
  using StagedWeights = StagedRows<typename Shape::Element, Patch::DEPTH>;
  using Tokens = TokenStage<Shape>;
  enum : uint {
    WEIGHT_WORDS = Patch::ROWS * StagedWeights::ROW_WORDS,
    STAGING_WORDS = WEIGHT_WORDS + Shape::TOKENS * Staged::ROW_WORDS,
    STRIP_STRIDE = Shape::SIMD_ROWS + 8,
  };
  static_assert(Shape::SIMDGROUPS * 8 * STRIP_STRIDE <= 4 * STAGING_WORDS,
                "the results leave through the operands' memory");

  template <typename Places>
  INLINE static void multiply(thread Sums& sums,
                              const thread Places& places,
                              Stretch stretch,
                              threadgroup uint4* staging,
                              uint simdgroup,
                              uint lane) {
    threadgroup uint4* weight_tile = staging;
    threadgroup uint4* token_tile = staging + WEIGHT_WORDS;
    const uint thread_index = simdgroup * LANES + lane;
    PackedRow<Shape::WIDE> rows[Weights::PASSES];
    if (!TRANSPOSED) Weights::locate(rows, places, thread_index);
    WeightColumns<Shape::WIDE> columns = Places::columns(places);
    typename Tokens::Start starts[Tokens::RUNS];
    Tokens::locate(starts, places, thread_index);
    const uint width = TRANSPOSED ? columns.rows : rows[0].width;
    const uint groups = divide_up(width, GROUP_VALUES);
    const uint live = stretch.live;
    const uint simd_live = live == Shape::TOKENS ? uint(Shape::SIMD_TOKENS)
                                                 : live - min(live, Shape::first_token(simdgroup));
    const uint first_row = Shape::first_row(simdgroup);
    const threadgroup typename Shape::Element* own_weights =
        TRANSPOSED ? StagedWeights::row_at(weight_tile, 0) + first_row
                   : StagedWeights::row_at(weight_tile, first_row);

    Tile::clear(sums);
    for (uint step = stretch.first_group; step < stretch.end_group; step += Shape::STEP_GROUPS) {
      // Other threadgroups hide these loads. Fetching a step ahead costs registers, and is slower.
      Tokens tokens;
      Tokens::fetch(tokens, starts, live, width, step, thread_index);
      if (TRANSPOSED) {
        columns.first_row = step * GROUP_VALUES;
        Weights::locate(rows, columns, thread_index);
      }
      const Weights weights =
          Weights::fetch(rows, TRANSPOSED ? columns.first_group : step, thread_index);
      // Columns past the matrix's edge need no zeros, since their sums are dropped.
      Weights::store(weights, weight_tile, TRANSPOSED ? ~0u : groups - step, thread_index);
      Tokens::store(tokens, token_tile, live, groups - step, thread_index);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      Tile::template multiply_add<Shape::DEPTH, Staged::STRIDE, StagedWeights::STRIDE, TRANSPOSED>(
          sums, Staged::row_at(token_tile, Shape::first_token(simdgroup)), own_weights, simd_live,
          lane);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  // Which lane holds which sum is unspecified, so they pass through memory.
  INLINE static const threadgroup float* strip(
      thread Sums& sums, uint index, threadgroup uint4* staging, uint simdgroup, uint lane) {
    threadgroup float* out =
        reinterpret_cast<threadgroup float*>(staging) + simdgroup * 8 * STRIP_STRIDE;
    simdgroup_barrier(mem_flags::mem_threadgroup);
    Tile::template store_strip<STRIP_STRIDE>(sums, index, out, lane);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    return out;
  }
};
