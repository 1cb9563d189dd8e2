// Tiled matmul for prefill.
#include "linear_params.h"
#include "tile_shape.h"

template <typename T, bool WIDE>
struct DensePlaces {
  enum : uint { IS_STRIDED = 1 };
  PackedRow<WIDE> first_row;
  ulong row_stride;
  uint rows;
  const device T* first_token;
  ulong token_stride;
  uint tokens;

  INLINE static PackedRow<WIDE> row(const thread DensePlaces& at, uint row) {
    PackedRow<WIDE> found = at.first_row;
    found.bytes += min(row, at.rows - 1) * at.row_stride;
    return found;
  }
  INLINE static const device T* token(const thread DensePlaces& at, uint token) {
    return at.first_token + min(token, at.tokens - 1) * at.token_stride;
  }
  // A lone token has a stride of zero.
  INLINE static uint stride(const thread DensePlaces& at) {
    return max(uint(at.token_stride), at.first_row.width);
  }
};

// With params.splits above one, Out is float and y is [splits, tokens, rows], for `merge_splits` to
// add up and finish.
template <typename Units, typename Shape, typename T, typename Out, typename Finish>
kernel void qmm(const device T* x [[buffer(0)]],
                const device uchar* weight [[buffer(1)]],
                const device T* bias [[buffer(2)]],
                const device T* other [[buffer(3)]],
                device Out* y [[buffer(4)]],
                constant LinearParams& params [[buffer(5)]],
                uint tile [[threadgroup_position_in_grid]],
                uint simdgroup [[simdgroup_index_in_threadgroup]],
                uint lane [[thread_index_in_simdgroup]]) {
  using Tiled = TiledProduct<Units, Shape>;
  using Format = typename Shape::Format;
  constexpr uint TOKENS = Shape::TOKENS;
  constexpr uint ROWS = Shape::ROWS;
  constexpr uint SIMD_ROWS = Shape::SIMD_ROWS;
  constexpr uint STEP_GROUPS = Shape::STEP_GROUPS;
  threadgroup uint codebook[Format::Codebook::WORDS + 1];
  threadgroup uint4 staging[Tiled::STAGING_WORDS];
  const uint thread_index = simdgroup * LANES + lane;
  stage_codebook<typename Format::Codebook, Shape::THREADS>(codebook, thread_index);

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

  const DensePlaces<T, Shape::WIDE> places = {
      {weight + first_row * ulong(params.weight.stride), width, codebook},
      ulong(params.weight.stride),
      row_count - first_row,
      x + first_token * ulong(params.x_stride),
      ulong(params.x_stride),
      token_count - first_token};
  typename Tiled::Sums sums;
  Tiled::multiply(sums, places, {first_group, end_group, TOKENS}, staging, simdgroup, lane);
  if (Shape::SHARERS > 1 && simdgroup >= Shape::SIMDGROUPS) return;

  device Out* split_y = y + ulong(split) * token_count * row_count;
  UNROLL for (uint s = 0; s < Shape::SIMD_TOKENS / 8; ++s) {
    const threadgroup float* strip = Tiled::strip(sums, s, staging, simdgroup, lane);
    for (uint i = lane; i < 8 * SIMD_ROWS; i += LANES) {
      const uint token = first_token + Shape::first_token(simdgroup) + 8 * s + i / SIMD_ROWS;
      const uint out_row = first_row + Shape::first_row(simdgroup) + i % SIMD_ROWS;
      if (token < token_count && out_row < row_count) {
        const float sum = strip[i / SIMD_ROWS * Tiled::STRIP_STRIDE + i % SIMD_ROWS];
        const float offset = split == 0 ? bias_at(bias, out_row, params.weight.has_bias) : 0.0f;
        write_sum<Finish>(sum + offset, other, split_y, token, out_row, params);
      }
    }
  }
}
