// Three tiled matmuls in one launch, since a small K or V alone would leave most of the GPU idle.
// There may be a fourth, in the format of the third. The shapes differ only by their formats.
#include "dense_tile.h"
#include "side_by_side.h"

struct JointTileParams {
  LinearParams whole;
  long row_tiles;
  MatrixParams first;
  MatrixParams second;
  MatrixParams third;
  MatrixParams fourth;
};

template <typename QUnits,
          typename Q,
          typename KUnits,
          typename K,
          typename VUnits,
          typename V,
          typename T,
          typename Out>
kernel void qkv_qmm(const device T* x [[buffer(0)]],
                    const device uchar* q [[buffer(1)]],
                    const device uchar* k [[buffer(2)]],
                    const device uchar* v [[buffer(3)]],
                    const device uchar* w [[buffer(4)]],
                    const device T* q_bias [[buffer(5)]],
                    const device T* k_bias [[buffer(6)]],
                    const device T* v_bias [[buffer(7)]],
                    const device T* w_bias [[buffer(8)]],
                    device Out* y [[buffer(9)]],
                    constant JointTileParams& params [[buffer(10)]],
                    uint tile [[threadgroup_position_in_grid]],
                    uint simdgroup [[simdgroup_index_in_threadgroup]],
                    uint lane [[thread_index_in_simdgroup]]) {
  constexpr uint CODEBOOK_WORDS =
      largest(Q::Format::Codebook::WORDS, K::Format::Codebook::WORDS, V::Format::Codebook::WORDS);
  constexpr uint STAGING_WORDS =
      largest(TiledProduct<QUnits, Q>::STAGING_WORDS, TiledProduct<KUnits, K>::STAGING_WORDS,
              TiledProduct<VUnits, V>::STAGING_WORDS);
  threadgroup uint codebook[CODEBOOK_WORDS + 1];
  threadgroup uint4 staging[STAGING_WORDS];

  const uint token_tiles = divide_up(uint(params.whole.tokens), Q::TOKENS);
  const uint row_tiles = uint(params.row_tiles);
  const Part part = part_of<Q::ROWS>(tile / token_tiles % row_tiles, params);
  const DenseTile<T> own = {one_of(part.index, q, k, v, w),
                            one_of(part.index, q_bias, k_bias, v_bias, w_bias),
                            part.stride,
                            part.has_bias,
                            part.rows,
                            part.column,
                            part.first_row,
                            tile % token_tiles * Q::TOKENS,
                            tile / token_tiles / row_tiles};

  // Matrices of one format share one copy of the loop.
  const bool is_like_k = part.index == 1 || (is_same_v<V, K> && part.index >= 2);
  if (!is_same_v<K, Q> && is_like_k) {
    multiply_tile<KUnits, K, KeepSum>(x, own, x, y, params.whole, codebook, staging, simdgroup,
                                      lane);
  } else if (!is_same_v<V, Q> && !is_same_v<V, K> && part.index >= 2) {
    multiply_tile<VUnits, V, KeepSum>(x, own, x, y, params.whole, codebook, staging, simdgroup,
                                      lane);
  } else {
    multiply_tile<QUnits, Q, KeepSum>(x, own, x, y, params.whole, codebook, staging, simdgroup,
                                      lane);
  }
}
