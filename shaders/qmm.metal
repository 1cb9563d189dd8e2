// Tiled matmul for prefill. A threadgroup decodes a tile of weights into threadgroup memory, puts
// a tile of activations beside it, and its simdgroups multiply them on the matrix units.
#include "linear_params.h"
#include "staging.h"
#include "target/matrix_tile.h"

// A threadgroup sums TOKENS x ROWS outputs, DEPTH values of K a step, and each of its simdgroups
// SIMD_TOKENS x SIMD_ROWS of them. With params.splits above one, Out is float and y is
// [splits, tokens, rows], for `merge_splits` to add up.
template <typename Format,
          typename T,
          bool WIDE,
          typename Element,
          typename Out,
          uint TOKENS,
          uint ROWS,
          uint DEPTH,
          uint SIMD_TOKENS,
          uint SIMD_ROWS>
kernel void qmm(const device T* x [[buffer(0)]],
                const device uchar* weight [[buffer(1)]],
                const device T* bias [[buffer(2)]],
                device Out* y [[buffer(3)]],
                constant LinearParams& params [[buffer(4)]],
                uint tile [[threadgroup_position_in_grid]],
                uint simdgroup [[simdgroup_index_in_threadgroup]],
                uint lane [[thread_index_in_simdgroup]]) {
  constexpr uint SIMDGROUPS = (TOKENS / SIMD_TOKENS) * (ROWS / SIMD_ROWS);
  constexpr uint THREADS = SIMDGROUPS * LANES;
  using Weights = WeightStage<Format, Element, ROWS, DEPTH, THREADS>;
  using Tokens = TokenStage<T, Element, TOKENS, DEPTH, THREADS>;
  using Staged = StagedRows<Element, DEPTH>;
  using Tile = MatrixTile<Element, SIMD_TOKENS, SIMD_ROWS>;
  constexpr uint STEP_GROUPS = DEPTH / GROUP_VALUES;
  constexpr uint STAGING_WORDS = (ROWS + TOKENS) * Staged::ROW_WORDS;
  constexpr uint STRIP_STRIDE = SIMD_ROWS + 8;
  static_assert(SIMDGROUPS * 8 * STRIP_STRIDE <= 4 * STAGING_WORDS,
                "the results leave through the operands' memory");

  threadgroup uint codebook[Format::Codebook::WORDS + 1];
  threadgroup uint4 staging[STAGING_WORDS];
  threadgroup uint4* weight_tile = staging;
  threadgroup uint4* token_tile = staging + ROWS * Staged::ROW_WORDS;
  const uint thread_index = simdgroup * LANES + lane;
  stage_codebook<typename Format::Codebook, THREADS>(codebook, thread_index);

  const uint token_count = uint(params.tokens);
  const uint row_count = uint(params.rows);
  const uint width = uint(params.width);
  // Tiles that read the same weights are neighbours, so all but the first find them in cache.
  const uint token_tiles = divide_up(token_count, TOKENS);
  const uint row_tiles = divide_up(row_count, ROWS);
  const uint first_token = tile % token_tiles * TOKENS;
  const uint first_row = tile / token_tiles % row_tiles * ROWS;
  const uint split = tile / token_tiles / row_tiles;
  const uint groups = divide_up(width, GROUP_VALUES);
  const uint split_groups =
      divide_up(divide_up(groups, STEP_GROUPS), uint(params.splits)) * STEP_GROUPS;
  const uint first_group = split * split_groups;
  const uint end_group = min(groups, first_group + split_groups);

  // Past an edge the last row or token is read again, which keeps branches out of the loop.
  PackedRow<WIDE> rows[Weights::PASSES];
  UNROLL for (uint pass = 0; pass < Weights::PASSES; ++pass) {
    const uint row = min(first_row + Weights::row_of(thread_index, pass), row_count - 1);
    rows[pass] = {weight + row * ulong(params.weight_stride), width, codebook};
  }
  ulong x_offsets[Tokens::RUNS];
  UNROLL for (uint j = 0; j < Tokens::RUNS; ++j) {
    const uint token = min(first_token + Tokens::token_of(thread_index, j), token_count - 1);
    x_offsets[j] = token * ulong(params.x_stride);
  }
  const uint simd_token = simdgroup / (ROWS / SIMD_ROWS) * SIMD_TOKENS;
  const uint simd_row = simdgroup % (ROWS / SIMD_ROWS) * SIMD_ROWS;

  typename Tile::Sums sums;
  Tile::clear(sums);
  Weights weights = Weights::fetch(rows, first_group, thread_index);
  Tokens tokens = Tokens::template fetch<WIDE>(x, x_offsets, width, first_group, thread_index);
  for (uint step = first_group; step < end_group; step += STEP_GROUPS) {
    Weights::store(weights, weight_tile, groups - step, thread_index);
    Tokens::store(tokens, token_tile, groups - step, thread_index);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    // The next step's loads are in flight while this one multiplies.
    weights = Weights::fetch(rows, step + STEP_GROUPS, thread_index);
    tokens = Tokens::template fetch<WIDE>(x, x_offsets, width, step + STEP_GROUPS, thread_index);
    Tile::template multiply_add<DEPTH, Staged::STRIDE>(sums, Staged::row_at(token_tile, simd_token),
                                                       Staged::row_at(weight_tile, simd_row), lane);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // Which lane holds which sum is unspecified, so they pass through memory, eight tokens at a time.
  threadgroup float* strip =
      reinterpret_cast<threadgroup float*>(weight_tile) + simdgroup * 8 * STRIP_STRIDE;
  device Out* split_y = y + ulong(split) * token_count * row_count;
  UNROLL for (uint s = 0; s < SIMD_TOKENS / 8; ++s) {
    Tile::template store_strip<STRIP_STRIDE>(sums, s, strip, lane);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    for (uint i = lane; i < 8 * SIMD_ROWS; i += LANES) {
      const uint token = first_token + simd_token + 8 * s + i / SIMD_ROWS;
      const uint out_row = first_row + simd_row + i % SIMD_ROWS;
      if (token < token_count && out_row < row_count) {
        const float sum = strip[i / SIMD_ROWS * STRIP_STRIDE + i % SIMD_ROWS];
        split_y[ulong(token) * row_count + out_row] =
            static_cast<Out>(sum + (split == 0 ? bias_at(bias, out_row, params) : 0.0f));
      }
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }
}
