// One threadgroup's tile of a dense product.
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
  WeightColumns<WIDE> transposed;

  INLINE static PackedRow<WIDE> row(const thread DensePlaces& at, uint row) {
    PackedRow<WIDE> found = at.first_row;
    found.bytes += min(row, at.rows - 1) * at.row_stride;
    return found;
  }
  INLINE static const device T* token(const thread DensePlaces& at, uint token) {
    return at.first_token + min(token, at.tokens - 1) * at.token_stride;
  }
  INLINE static WeightColumns<WIDE> columns(const thread DensePlaces& at) { return at.transposed; }
  // A lone token has a stride of zero.
  INLINE static uint stride(const thread DensePlaces& at) {
    return max(uint(at.token_stride), at.first_row.width);
  }
};

template <typename T>
struct DenseTile {
  const device uchar* weight;
  const device T* bias;
  long stride;
  long has_bias;
  uint row_count;
  // Where the matrix's results start in a row of y.
  uint column;
  uint first_row;
  uint first_token;
  uint split;
};

// `params.weight.rows` counts those of all the matrices that share y. With splits, Out is float and
// y is [splits, tokens, rows], for `merge_splits` to add up and finish.
template <typename Units, typename Shape, typename Finish, typename T, typename Out>
INLINE void multiply_tile(const device T* x,
                          DenseTile<T> tile,
                          const device T* other,
                          device Out* y,
                          constant LinearParams& params,
                          threadgroup uint* codebook,
                          threadgroup uint4* staging,
                          uint simdgroup,
                          uint lane) {
  using Tiled = TiledProduct<Units, Shape>;
  constexpr uint SIMD_ROWS = Shape::SIMD_ROWS;
  constexpr uint STEP_GROUPS = Shape::STEP_GROUPS;
  const uint thread_index = simdgroup * LANES + lane;
  stage_codebook<typename Shape::Format::Codebook, Shape::THREADS>(codebook, thread_index);

  const uint token_count = uint(params.tokens);
  const uint width = uint(params.width);
  const uint groups = divide_up(width, GROUP_VALUES);
  const uint split_groups =
      divide_up(divide_up(groups, STEP_GROUPS), uint(params.splits)) * STEP_GROUPS;
  const uint first_group = tile.split * split_groups;
  const uint end_group = min(groups, first_group + split_groups);

  const DensePlaces<T, Shape::WIDE> places = {
      {tile.weight + tile.first_row * ulong(tile.stride), width, codebook},
      ulong(tile.stride),
      tile.row_count - tile.first_row,
      x + tile.first_token * ulong(params.x_stride),
      ulong(params.x_stride),
      token_count - tile.first_token,
      {{tile.weight, tile.row_count, codebook},
       ulong(tile.stride),
       width,
       tile.first_row / GROUP_VALUES,
       0}};
  typename Tiled::Sums sums;
  Tiled::multiply(sums, places, {first_group, end_group, Shape::TOKENS}, staging, simdgroup, lane);
  if (Shape::SHARERS > 1 && simdgroup >= Shape::SIMDGROUPS) return;

  device Out* split_y =
      y + ulong(tile.split) * token_count * uint(params.weight.rows) + tile.column;
  UNROLL for (uint s = 0; s < Shape::SIMD_TOKENS / 8; ++s) {
    const threadgroup float* strip = Tiled::strip(sums, s, staging, simdgroup, lane);
    for (uint i = lane; i < 8 * SIMD_ROWS; i += LANES) {
      const uint token = tile.first_token + Shape::first_token(simdgroup) + 8 * s + i / SIMD_ROWS;
      const uint row = tile.first_row + Shape::first_row(simdgroup) + i % SIMD_ROWS;
      if (token < token_count && row < tile.row_count) {
        const float sum = strip[i / SIMD_ROWS * Tiled::STRIP_STRIDE + i % SIMD_ROWS];
        const float offset = tile.split == 0 ? bias_at(tile.bias, row, tile.has_bias) : 0.0f;
        write_sum<Finish>(sum + offset, other, split_y, token, row, params);
      }
    }
  }
}
