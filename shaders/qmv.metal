// Mat-vec for one token or a few.
#include "linear_params.h"
#include "mat_vec.h"

template <typename Product,
          typename T,
          bool WIDE,
          uint TOKENS,
          uint ROWS,
          uint SIMDGROUPS,
          uint SHARERS>
kernel void qmv(const device T* x [[buffer(0)]],
                const device uchar* weight [[buffer(1)]],
                const device T* bias [[buffer(2)]],
                device T* y [[buffer(3)]],
                constant LinearParams& params [[buffer(4)]],
                uint tile [[threadgroup_position_in_grid]],
                uint simdgroup [[simdgroup_index_in_threadgroup]],
                uint lane [[thread_index_in_simdgroup]]) {
  constexpr uint OUTPUTS = TOKENS * ROWS;
  static_assert(SIMDGROUPS % SHARERS == 0, "sharers are in one threadgroup");
  threadgroup uint codebook[Product::Codebook::WORDS + 1];
  threadgroup float shares[SIMDGROUPS * OUTPUTS];
  stage_codebook<typename Product::Codebook, SIMDGROUPS * LANES>(codebook,
                                                                 simdgroup * LANES + lane);

  const uint token_count = uint(params.tokens);
  const uint row_count = uint(params.rows);
  const uint width = uint(params.width);
  // Tiles that read the same weights are neighbours, so all but the first find them in cache.
  const uint token_tiles = divide_up(token_count, TOKENS);
  const uint first_token = tile % token_tiles * TOKENS;
  const uint first_row = (tile / token_tiles * (SIMDGROUPS / SHARERS) + simdgroup / SHARERS) * ROWS;

  // Past an edge the last row or token is read again, which keeps branches out of the loop.
  PackedRow<WIDE> rows[ROWS];
  UNROLL for (uint r = 0; r < ROWS; ++r) {
    const ulong offset = ulong(min(first_row + r, row_count - 1)) * ulong(params.weight_stride);
    rows[r] = {weight + offset, width, codebook};
  }
  ulong x_offsets[TOKENS];
  UNROLL for (uint t = 0; t < TOKENS; ++t) {
    x_offsets[t] = ulong(min(first_token + t, token_count - 1)) * ulong(params.x_stride);
  }

  const float total =
      multiply_rows<Product, TOKENS, ROWS, SHARERS>(rows, x, x_offsets, shares, simdgroup, lane);
  const uint token = first_token + lane / ROWS;
  const uint row = first_row + lane % ROWS;
  if (simdgroup % SHARERS == 0 && lane < OUTPUTS && token < token_count && row < row_count) {
    y[ulong(token) * row_count + row] = static_cast<T>(total + bias_at(bias, row, params));
  }
}
