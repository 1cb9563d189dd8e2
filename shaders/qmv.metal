// Mat-vec for one token or a few.
#include "linear_params.h"
#include "mat_vec.h"

template <typename Product,
          typename Finish,
          typename T,
          bool WIDE,
          uint TOKENS,
          uint ROWS,
          uint SIMDGROUPS,
          uint SHARERS>
kernel void qmv(const device T* x [[buffer(0)]],
                const device uchar* weight [[buffer(1)]],
                const device T* bias [[buffer(2)]],
                const device T* other [[buffer(3)]],
                device T* y [[buffer(4)]],
                constant LinearParams& params [[buffer(5)]],
                uint tile [[threadgroup_position_in_grid]],
                uint simdgroup [[simdgroup_index_in_threadgroup]],
                uint lane [[thread_index_in_simdgroup]]) {
  using In = Operands<T, WIDE, TOKENS, ROWS>;
  static_assert(SIMDGROUPS % SHARERS == 0, "sharers are in one threadgroup");
  threadgroup uint codebook[Product::Codebook::WORDS + 1];
  threadgroup float shares[SIMDGROUPS * In::OUTPUTS];
  stage_codebook<typename Product::Codebook, SIMDGROUPS * LANES>(codebook,
                                                                 simdgroup * LANES + lane);

  const uint token_count = uint(params.tokens);
  const uint row_count = uint(params.weight.rows);
  // Tiles that read the same weights are neighbours, so all but the first find them in cache.
  const uint token_tiles = divide_up(token_count, TOKENS);
  const uint first_token = tile % token_tiles * TOKENS;
  const uint first_row = (tile / token_tiles * (SIMDGROUPS / SHARERS) + simdgroup / SHARERS) * ROWS;

  In in;
  In::set_rows(in, {weight, uint(params.width), codebook}, params.weight.stride, first_row,
               row_count);
  In::set_tokens(in, x, params.x_stride, first_token, token_count);
  const float sum = multiply_rows<Product, NoNorm, SHARERS>(in, shares, simdgroup, lane).product;

  const uint token = first_token + lane / ROWS;
  const uint row = first_row + lane % ROWS;
  if (simdgroup % SHARERS == 0 && lane < In::OUTPUTS && token < token_count && row < row_count) {
    write_sum<Finish>(sum + bias_at(bias, row, params.weight.has_bias), other, y, token, row,
                      params);
  }
}
