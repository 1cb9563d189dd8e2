// RMSNorm on its own. SHARERS simdgroups take a row.
#include "norm.h"
#include "run.h"
#include "strided_rows.h"

struct NormParams {
  StridedRows x;
  long eps;
};

template <typename Norm, typename T, bool WIDE, uint SIMDGROUPS, uint SHARERS>
kernel void rms_norm(const device T* x [[buffer(0)]],
                     const device T* weight [[buffer(1)]],
                     device T* y [[buffer(2)]],
                     constant NormParams& params [[buffer(3)]],
                     uint tile [[threadgroup_position_in_grid]],
                     uint simdgroup [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {
  constexpr uint STEP = SHARERS * LANES * RUN_VALUES;
  threadgroup float shares[SIMDGROUPS];
  const uint width = uint(params.x.width);
  const uint row = tile * (SIMDGROUPS / SHARERS) + simdgroup / SHARERS;
  const uint end = row < uint(params.x.count) ? width : 0;
  const uint first = (simdgroup % SHARERS * LANES + lane) * RUN_VALUES;
  const ulong offset = offset_of_row(row, params.x);

  float values[RUN_VALUES];
  float squares = 0.0f;
  for (uint k = first; k < end; k += STEP) {
    widen(read_run<WIDE>(x + offset, k, width), values);
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { squares = fma(values[i], values[i], squares); }
  }
  squares = simd_sum(squares);
  if (SHARERS > 1) {
    if (lane == 0) shares[simdgroup] = squares;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    squares = 0.0f;
    UNROLL for (uint s = 0; s < SHARERS; ++s) {
      squares += shares[simdgroup / SHARERS * SHARERS + s];
    }
  }

  const float scale = Norm::scale(squares, width, float_param(params.eps));
  for (uint k = first; k < end; k += STEP) {
    float weights[RUN_VALUES];
    widen(read_run<WIDE>(x + offset, k, width), values);
    widen(read_run<WIDE>(weight, k, width), weights);
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
      values[i] = Norm::weighed(values[i] * scale, weights[i]);
    }
    write_run<WIDE>(y + row * ulong(width), k, width, values);
  }
}
