// Three mat-vecs in one launch, with their results side by side. A threadgroup serves one matrix.
// There may be a fourth, in the format of the third.
#include "joint_params.h"

template <typename Product, typename Norm, uint SIMDGROUPS, uint SHARERS, typename In>
INLINE OutputSum stage_and_multiply(const thread In& in,
                                    threadgroup uint* codebook,
                                    threadgroup float* shares,
                                    uint simdgroup,
                                    uint lane) {
  stage_codebook<typename Product::Codebook, SIMDGROUPS * LANES>(codebook,
                                                                 simdgroup * LANES + lane);
  return multiply_rows<Product, Norm, SHARERS>(in, shares, simdgroup, lane);
}

template <typename Choice>
INLINE Choice one_of(uint index, Choice first, Choice second, Choice third, Choice fourth) {
  return index == 0 ? first : index == 1 ? second : index == 2 ? third : fourth;
}

INLINE constexpr uint larger(uint a, uint b) {
  return a > b ? a : b;
}

template <typename Q,
          typename K,
          typename V,
          typename Norm,
          typename T,
          bool WIDE,
          uint TOKENS,
          uint ROWS,
          uint SIMDGROUPS,
          uint SHARERS>
kernel void qkv_qmv(const device T* x [[buffer(0)]],
                    const device uchar* q [[buffer(1)]],
                    const device uchar* k [[buffer(2)]],
                    const device uchar* v [[buffer(3)]],
                    const device uchar* w [[buffer(4)]],
                    const device T* q_bias [[buffer(5)]],
                    const device T* k_bias [[buffer(6)]],
                    const device T* v_bias [[buffer(7)]],
                    const device T* w_bias [[buffer(8)]],
                    const device T* norm_weight [[buffer(9)]],
                    device T* y [[buffer(10)]],
                    constant JointParams& params [[buffer(11)]],
                    uint tile [[threadgroup_position_in_grid]],
                    uint simdgroup [[simdgroup_index_in_threadgroup]],
                    uint lane [[thread_index_in_simdgroup]]) {
  using In = Operands<T, WIDE, TOKENS, ROWS>;
  constexpr uint GROUP_ROWS = SIMDGROUPS / SHARERS * ROWS;
  constexpr uint WORDS = larger(Q::Codebook::WORDS, larger(K::Codebook::WORDS, V::Codebook::WORDS));
  constexpr uint SHARE_FLOATS = Shares<Norm, In::OUTPUTS>::FLOATS;
  threadgroup uint codebook[WORDS + 1];
  threadgroup float shares[SIMDGROUPS * SHARE_FLOATS];

  const uint token_count = uint(params.tokens);
  const uint token_tiles = divide_up(token_count, TOKENS);
  const uint first_token = tile % token_tiles * TOKENS;
  const uint q_rows = uint(params.first.rows);
  const uint k_rows = uint(params.second.rows);
  const uint v_rows = uint(params.third.rows);
  const uint w_rows = uint(params.fourth.rows);
  const uint row_tile = tile / token_tiles;
  const uint k_tile = divide_up(q_rows, GROUP_ROWS);
  const uint v_tile = k_tile + divide_up(k_rows, GROUP_ROWS);
  const uint w_tile = v_tile + divide_up(v_rows, GROUP_ROWS);
  const uint part = row_tile < k_tile ? 0 : row_tile < v_tile ? 1 : row_tile < w_tile ? 2 : 3;
  const uint row_count = one_of(part, q_rows, k_rows, v_rows, w_rows);
  const uint first_row = (row_tile - one_of(part, 0u, k_tile, v_tile, w_tile)) * GROUP_ROWS +
                         simdgroup / SHARERS * ROWS;

  In in;
  const long stride = one_of(part, params.first.stride, params.second.stride, params.third.stride,
                             params.fourth.stride);
  In::set_rows(in, {one_of(part, q, k, v, w), uint(params.width), codebook}, stride, first_row,
               row_count);
  In::set_tokens(in, x, params.x_stride, first_token, token_count);
  in.norm_weight = norm_weight;

  // Matrices of one format share one copy of the loop.
  OutputSum sum;
  if (!is_same_v<V, Q> && part >= 2) {
    sum = stage_and_multiply<V, Norm, SIMDGROUPS, SHARERS>(in, codebook, shares, simdgroup, lane);
  } else if (!is_same_v<K, Q> && part == 1) {
    sum = stage_and_multiply<K, Norm, SIMDGROUPS, SHARERS>(in, codebook, shares, simdgroup, lane);
  } else {
    sum = stage_and_multiply<Q, Norm, SIMDGROUPS, SHARERS>(in, codebook, shares, simdgroup, lane);
  }

  const uint token = first_token + lane / ROWS;
  const uint row = first_row + lane % ROWS;
  if (simdgroup % SHARERS == 0 && lane < In::OUTPUTS && token < token_count && row < row_count) {
    const long has_bias = one_of(part, params.first.has_bias, params.second.has_bias,
                                 params.third.has_bias, params.fourth.has_bias);
    const float bias = bias_at(one_of(part, q_bias, k_bias, v_bias, w_bias), row, has_bias);
    const ulong column =
        one_of(part, 0u, q_rows, q_rows + k_rows, q_rows + k_rows + v_rows) + ulong(row);
    y[token * (ulong(q_rows) + k_rows + v_rows + w_rows) + column] =
        static_cast<T>(normalised<Norm>(sum, params) + bias);
  }
}
