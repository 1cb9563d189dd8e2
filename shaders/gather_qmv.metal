// Experts for a few tokens: a mat-vec for each entry, straight from its id, with no sort.
#include "expert_params.h"
#include "mat_vec.h"

template <typename Product,
          typename T,
          bool WIDE,
          typename Id,
          typename Gate,
          bool WAVE,
          uint ROWS,
          uint SIMDGROUPS,
          uint SHARERS>
kernel void gather_qmv(const device T* x [[buffer(0)]],
                       const device uchar* weight [[buffer(1)]],
                       const device T* bias [[buffer(2)]],
                       const device Id* ids [[buffer(3)]],
                       device T* y [[buffer(4)]],
                       const device int* slot_table [[buffer(5)]],
                       constant ExpertParams& params [[buffer(6)]],
                       uint tile [[threadgroup_position_in_grid]],
                       uint simdgroup [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
  static_assert(ROWS % Gate::PARTS == 0, "an output's parts are in one simdgroup");
  static_assert(SIMDGROUPS % SHARERS == 0, "sharers are in one threadgroup");
  threadgroup uint codebook[Product::Codebook::WORDS + 1];
  threadgroup float shares[SIMDGROUPS * ROWS];
  stage_codebook<typename Product::Codebook, SIMDGROUPS * LANES>(codebook,
                                                                 simdgroup * LANES + lane);

  const uint outputs = uint(params.outputs);
  const uint row_tiles = divide_up(outputs * Gate::PARTS, SIMDGROUPS / SHARERS * ROWS);
  const uint entry = tile / row_tiles;
  const uint first_row = (tile % row_tiles * (SIMDGROUPS / SHARERS) + simdgroup / SHARERS) * ROWS;
  const uint output = (first_row + lane) / Gate::PARTS;
  const bool writes =
      simdgroup % SHARERS == 0 && lane < ROWS && lane % Gate::PARTS == 0 && output < outputs;

  const long id = long(ids[params.first_entry + entry]);
  if (id < 0 || id >= params.experts) {
    if (writes && !WAVE) y[y_offset_of(entry, output, params)] = static_cast<T>(0.0f);
    return;
  }
  const int matrix = WAVE ? slot_table[id] : int(id);
  if (WAVE && is_bad_slot(matrix, params)) {
    if (writes && matrix != NOT_IN_WAVE)
      y[y_offset_of(entry, output, params)] = static_cast<T>(NAN);
    return;
  }

  Operands<T, WIDE, 1, ROWS> in;
  UNROLL for (uint r = 0; r < ROWS; ++r) {
    const ulong offset = weight_offset_of<Gate, WAVE>(uint(matrix), first_row + r, params);
    in.rows[r] = {weight + offset, uint(params.width), codebook};
  }
  in.tokens[0] = x + x_offset_of(entry, params);
  const float sum = multiply_rows<Product, NoNorm, SHARERS>(in, shares, simdgroup, lane).product;
  const float gated = Gate::apply(sum, simd_shuffle_xor(sum, 1));
  if (writes) {
    y[y_offset_of(entry, output, params)] =
        static_cast<T>(gated + bias_at(bias, uint(id), output, params));
  }
}
