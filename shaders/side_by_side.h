// Up to four matrices of one launch, whose results lie side by side. A threadgroup serves one.
#include "linear_params.h"

template <typename Choice>
INLINE Choice one_of(uint index, Choice first, Choice second, Choice third, Choice fourth) {
  return index == 0 ? first : index == 1 ? second : index == 2 ? third : fourth;
}

INLINE constexpr uint largest(uint a, uint b, uint c) {
  return a > b && a > c ? a : b > c ? b : c;
}

struct Part {
  uint index;
  uint rows;
  uint first_row;
  // Where its results start in a row of y.
  uint column;
  long stride;
  long has_bias;
};

// Params has the MatrixParams `first` to `fourth`, whose tiles of ROWS are counted in that order.
template <uint ROWS, typename Params>
INLINE Part part_of(uint row_tile, constant Params& params) {
  const uint q_rows = uint(params.first.rows);
  const uint k_rows = uint(params.second.rows);
  const uint v_rows = uint(params.third.rows);
  const uint k_tile = divide_up(q_rows, ROWS);
  const uint v_tile = k_tile + divide_up(k_rows, ROWS);
  const uint w_tile = v_tile + divide_up(v_rows, ROWS);
  const uint index = row_tile < k_tile ? 0 : row_tile < v_tile ? 1 : row_tile < w_tile ? 2 : 3;
  return {index,
          one_of(index, q_rows, k_rows, v_rows, uint(params.fourth.rows)),
          (row_tile - one_of(index, 0u, k_tile, v_tile, w_tile)) * ROWS,
          one_of(index, 0u, q_rows, q_rows + k_rows, q_rows + k_rows + v_rows),
          one_of(index, params.first.stride, params.second.stride, params.third.stride,
                 params.fourth.stride),
          one_of(index, params.first.has_bias, params.second.has_bias, params.third.has_bias,
                 params.fourth.has_bias)};
}
