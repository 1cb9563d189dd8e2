// RMSNorm times the SiLU of a gate, which with GATE_FIRST comes before the norm. SHARERS simdgroups
// take a row.
#include "gate.h"
#include "norm.h"
#include "run.h"
#include "strided_rows.h"

struct GatedNormParams {
  StridedRows x;
  StridedRows gate;
  long groups;  // the rows of the weight, which those of x take in turn
  long eps;
};

template <typename T>
struct GatedRow {
  const device T* x;
  const device T* gate;
  const device T* weight;
};

// A run of results but for the norm's scale. Gives the sum of the squares that the scale needs.
template <bool WIDE, bool GATE_FIRST, typename T>
INLINE float unscaled_run(GatedRow<T> row, uint k, uint width, thread float* values) {
  float gates[RUN_VALUES], weights[RUN_VALUES];
  widen(read_run<WIDE>(row.x, k, width), values);
  widen(read_run<WIDE>(row.gate, k, width), gates);
  widen(read_run<WIDE>(row.weight, k, width), weights);
  float squares = 0.0f;
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
    const float gated = SiluGate::apply(gates[i], values[i]);
    const float measured = GATE_FIRST ? gated : values[i];
    squares = fma(measured, measured, squares);
    values[i] = gated * weights[i];
  }
  return squares;
}

template <typename T, bool WIDE, bool GATE_FIRST, uint SIMDGROUPS, uint SHARERS>
kernel void gated_norm(const device T* x [[buffer(0)]],
                       const device T* gate [[buffer(1)]],
                       const device T* weight [[buffer(2)]],
                       device T* y [[buffer(3)]],
                       constant GatedNormParams& params [[buffer(4)]],
                       uint tile [[threadgroup_position_in_grid]],
                       uint simdgroup [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
  constexpr uint STEP = SHARERS * LANES * RUN_VALUES;
  threadgroup float shares[SIMDGROUPS];
  const uint width = uint(params.x.width);
  const uint index = tile * (SIMDGROUPS / SHARERS) + simdgroup / SHARERS;
  const uint end = index < uint(params.x.count) ? width : 0;
  const uint first = (simdgroup % SHARERS * LANES + lane) * RUN_VALUES;
  const GatedRow<T> row = {x + offset_of_row(index, params.x),
                           gate + offset_of_row(index, params.gate),
                           weight + index % uint(params.groups) * ulong(width)};

  // A head is at most one run for each lane, which it keeps: so there is one trip to memory.
  float kept[RUN_VALUES], values[RUN_VALUES];
  float squares = 0.0f;
  if (first < end) squares = unscaled_run<WIDE, GATE_FIRST>(row, first, width, kept);
  for (uint k = first + STEP; k < end; k += STEP) {
    squares += unscaled_run<WIDE, GATE_FIRST>(row, k, width, values);
  }
  squares = simd_sum(squares);
  if (SHARERS > 1) {
    if (lane == 0) shares[simdgroup] = squares;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    squares = 0.0f;
    UNROLL for (uint s = 0; s < SHARERS; ++s) { squares += shares[s]; }
  }

  const float scale = RmsNorm::scale(squares, width, float_param(params.eps));
  for (uint k = first; k < end; k += STEP) {
    if (k != first) unscaled_run<WIDE, GATE_FIRST>(row, k, width, kept);
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { kept[i] *= scale; }
    write_run<WIDE>(y + index * ulong(width), k, width, kept);
  }
}
