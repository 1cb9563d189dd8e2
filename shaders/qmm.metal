// Tiled matmul for prefill.
#include "dense_tile.h"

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
  threadgroup uint codebook[Shape::Format::Codebook::WORDS + 1];
  threadgroup uint4 staging[TiledProduct<Units, Shape>::STAGING_WORDS];
  const uint rows = uint(params.weight.rows);
  // Tiles that read the same weights are neighbours, so all but the first find them in cache.
  const uint token_tiles = divide_up(uint(params.tokens), Shape::TOKENS);
  const uint row_tiles = divide_up(rows, Shape::ROWS);
  const DenseTile<T> own = {weight,
                            bias,
                            params.weight.stride,
                            params.weight.has_bias,
                            rows,
                            0,
                            tile / token_tiles % row_tiles * Shape::ROWS,
                            tile % token_tiles * Shape::TOKENS,
                            tile / token_tiles / row_tiles};
  multiply_tile<Units, Shape, Finish>(x, own, other, y, params, codebook, staging, simdgroup, lane);
}
