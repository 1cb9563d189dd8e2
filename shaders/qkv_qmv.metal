// Three mat-vecs in one launch, with their results side by side. A threadgroup serves one matrix.
// There may be a fourth, in the format of the third.
#include "joint_params.h"
#include "side_by_side.h"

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
  constexpr uint WORDS = largest(Q::Codebook::WORDS, K::Codebook::WORDS, V::Codebook::WORDS);
  constexpr uint SHARE_FLOATS = Shares<Norm, In::OUTPUTS>::FLOATS;
  threadgroup uint codebook[WORDS + 1];
  threadgroup float shares[SIMDGROUPS * SHARE_FLOATS];

  const uint token_count = uint(params.tokens);
  const uint token_tiles = divide_up(token_count, TOKENS);
  const uint first_token = tile % token_tiles * TOKENS;
  const Part part = part_of<GROUP_ROWS>(tile / token_tiles, params);
  const uint first_row = part.first_row + simdgroup / SHARERS * ROWS;

  In in;
  In::set_rows(in, {one_of(part.index, q, k, v, w), uint(params.width), codebook}, part.stride,
               first_row, part.rows);
  In::set_tokens(in, x, params.x_stride, first_token, token_count);
  in.norm_weight = norm_weight;

  // Matrices of one format share one copy of the loop.
  OutputSum sum;
  if (!is_same_v<V, Q> && part.index >= 2) {
    sum = stage_and_multiply<V, Norm, SIMDGROUPS, SHARERS>(in, codebook, shares, simdgroup, lane);
  } else if (!is_same_v<K, Q> && part.index == 1) {
    sum = stage_and_multiply<K, Norm, SIMDGROUPS, SHARERS>(in, codebook, shares, simdgroup, lane);
  } else {
    sum = stage_and_multiply<Q, Norm, SIMDGROUPS, SHARERS>(in, codebook, shares, simdgroup, lane);
  }

  const uint token = first_token + lane / ROWS;
  const uint row = first_row + lane % ROWS;
  if (simdgroup % SHARERS == 0 && lane < In::OUTPUTS && token < token_count && row < part.rows) {
    const device T* bias = one_of(part.index, q_bias, k_bias, v_bias, w_bias);
    const long rows =
        params.first.rows + params.second.rows + params.third.rows + params.fourth.rows;
    y[token * ulong(rows) + part.column + row] =
        static_cast<T>(normalised<Norm>(sum, params) + bias_at(bias, row, part.has_bias));
  }
}
