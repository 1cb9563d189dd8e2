// Tiled matmul for prefill.
#include "linear_params.h"
#include "tiled.h"

// With params.splits above one, Out is float and y is [splits, tokens, rows], for `merge_splits` to
// add up and finish.
template <typename Format,
          typename T,
          bool WIDE,
          typename Element,
          typename Out,
          typename Finish,
          uint TOKENS,
          uint ROWS,
          uint DEPTH,
          uint SIMD_TOKENS,
          uint SIMD_ROWS>
kernel void qmm(const device T* x [[buffer(0)]],
                const device uchar* weight [[buffer(1)]],
                const device T* bias [[buffer(2)]],
                const device T* other [[buffer(3)]],
                device Out* y [[buffer(4)]],
                constant LinearParams& params [[buffer(5)]],
                uint tile [[threadgroup_position_in_grid]],
                uint simdgroup [[simdgroup_index_in_threadgroup]],
                uint lane [[thread_index_in_simdgroup]]) {
  using Tiled = TiledProduct<Format, T, WIDE, Element, TOKENS, ROWS, DEPTH, SIMD_TOKENS, SIMD_ROWS>;
  using Weights = typename Tiled::Weights;
  using Tokens = typename Tiled::Tokens;
  constexpr uint STEP_GROUPS = Tiled::STEP_GROUPS;

  threadgroup uint codebook[Format::Codebook::WORDS + 1];
  threadgroup uint4 staging[Tiled::STAGING_WORDS];
  const uint thread_index = simdgroup * LANES + lane;
  stage_codebook<typename Format::Codebook, Tiled::THREADS>(codebook, thread_index);

  const uint token_count = uint(params.tokens);
  const uint row_count = uint(params.weight.rows);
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
    rows[pass] = {weight + row * ulong(params.weight.stride), width, codebook};
  }
  ulong x_offsets[Tokens::RUNS];
  UNROLL for (uint j = 0; j < Tokens::RUNS; ++j) {
    const uint token = min(first_token + Tokens::token_of(thread_index, j), token_count - 1);
    x_offsets[j] = token * ulong(params.x_stride);
  }

  typename Tiled::Sums sums;
  Tiled::multiply(sums, rows, x, x_offsets, TOKENS, first_group, end_group, staging, simdgroup,
                  lane);

  device Out* split_y = y + ulong(split) * token_count * row_count;
  UNROLL for (uint s = 0; s < SIMD_TOKENS / 8; ++s) {
    const threadgroup float* strip = Tiled::strip(sums, s, staging, simdgroup, lane);
    for (uint i = lane; i < 8 * SIMD_ROWS; i += LANES) {
      const uint token = first_token + Tiled::first_token(simdgroup) + 8 * s + i / SIMD_ROWS;
      const uint out_row = first_row + Tiled::first_row(simdgroup) + i % SIMD_ROWS;
      if (token < token_count && out_row < row_count) {
        const float sum = strip[i / SIMD_ROWS * Tiled::STRIP_STRIDE + i % SIMD_ROWS];
        const float offset = split == 0 ? bias_at(bias, out_row, params.weight.has_bias) : 0.0f;
        write_sum<Finish>(sum + offset, other, split_y, token, out_row, params);
      }
    }
  }
}
