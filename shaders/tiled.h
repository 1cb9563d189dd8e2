// The body of every tiled matmul. A threadgroup decodes a tile of weights into threadgroup memory,
// puts a tile of activations beside it, and its simdgroups multiply them on the matrix units.
#include "staging.h"
#include "target/matrix_tile.h"

// A threadgroup sums TOKENS x ROWS outputs, DEPTH values of K a step, and each of its simdgroups
// SIMD_TOKENS x SIMD_ROWS of them.
template <typename Format,
          typename T,
          bool WIDE,
          typename Element,
          uint TOKENS,
          uint ROWS,
          uint DEPTH,
          uint SIMD_TOKENS,
          uint SIMD_ROWS>
struct TiledProduct {
  using Staged = StagedRows<Element, DEPTH>;
  using Tile = MatrixTile<Element, SIMD_TOKENS, SIMD_ROWS>;
  using Sums = typename Tile::Sums;
  enum : uint {
    SIMDGROUPS = (TOKENS / SIMD_TOKENS) * (ROWS / SIMD_ROWS),
    THREADS = SIMDGROUPS * LANES,
    STEP_GROUPS = DEPTH / GROUP_VALUES,
    STAGING_WORDS = (ROWS + TOKENS) * Staged::ROW_WORDS,
    STRIP_STRIDE = SIMD_ROWS + 8,
  };
  using Weights = WeightStage<Format, Element, ROWS, DEPTH, THREADS>;
  using Tokens = TokenStage<T, Element, TOKENS, DEPTH, THREADS>;
  static_assert(SIMDGROUPS * 8 * STRIP_STRIDE <= 4 * STAGING_WORDS,
                "the results leave through the operands' memory");

  // Where a simdgroup's outputs start in the tile.
  static uint first_token(uint simdgroup) { return simdgroup / (ROWS / SIMD_ROWS) * SIMD_TOKENS; }
  static uint first_row(uint simdgroup) { return simdgroup % (ROWS / SIMD_ROWS) * SIMD_ROWS; }

  // Sums over the groups of K from `first_group` to `end_group`. `rows` and `x_offsets` are as the
  // stages take them. Only the first `live` tokens, a multiple of LIVE_STEP, are read or summed.
  static void multiply(thread Sums& sums,
                       const thread PackedRow<WIDE>* rows,
                       const device T* x,
                       const thread ulong* x_offsets,
                       uint live,
                       uint first_group,
                       uint end_group,
                       threadgroup uint4* staging,
                       uint simdgroup,
                       uint lane) {
    threadgroup uint4* weight_tile = staging;
    threadgroup uint4* token_tile = staging + ROWS * Staged::ROW_WORDS;
    const uint thread_index = simdgroup * LANES + lane;
    const uint width = rows[0].width;
    const uint groups = divide_up(width, GROUP_VALUES);
    const uint simd_live = live == TOKENS ? SIMD_TOKENS : live - min(live, first_token(simdgroup));

    Tile::clear(sums);
    Weights weights = Weights::fetch(rows, first_group, thread_index);
    Tokens tokens;
    Tokens::template fetch<WIDE>(tokens, x, x_offsets, live, width, first_group, thread_index);
    for (uint step = first_group; step < end_group; step += STEP_GROUPS) {
      Weights::store(weights, weight_tile, groups - step, thread_index);
      Tokens::store(tokens, token_tile, live, groups - step, thread_index);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      // The next step's loads are in flight while this one multiplies.
      const uint next = step + STEP_GROUPS;
      weights = Weights::fetch(rows, next, thread_index);
      Tokens::template fetch<WIDE>(tokens, x, x_offsets, live, width, next, thread_index);
      Tile::template multiply_add<DEPTH, Staged::STRIDE>(
          sums, Staged::row_at(token_tile, first_token(simdgroup)),
          Staged::row_at(weight_tile, first_row(simdgroup)), simd_live, lane);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
  }

  // Which lane holds which sum is unspecified, so they pass through memory, eight tokens at a time:
  // those from 8 * index, with STRIP_STRIDE floats to a token.
  static const threadgroup float* strip(
      thread Sums& sums, uint index, threadgroup uint4* staging, uint simdgroup, uint lane) {
    threadgroup float* out =
        reinterpret_cast<threadgroup float*>(staging) + simdgroup * 8 * STRIP_STRIDE;
    simdgroup_barrier(mem_flags::mem_threadgroup);
    Tile::template store_strip<STRIP_STRIDE>(sums, index, out, lane);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    return out;
  }
};
