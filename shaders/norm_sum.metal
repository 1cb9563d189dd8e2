// A norm, the sum with the residual, and the norms on either side. A threadgroup takes a row, and
// each thread loads its RUNS runs of every operand before it uses any.
#include "norm.h"
#include "run.h"

struct NormSumParams {
  long width;
  long eps;
  long has_scale;
};

template <typename Norm, typename T, uint RUNS, uint SIMDGROUPS>
struct HeldRow {
  enum : uint { STEP = SIMDGROUPS * LANES * RUN_VALUES };

  // Past the row's end its start is read again, which keeps branches from between the loads.
  INLINE static void read(const device T* row, uint first, uint width, thread Run<T>* runs) {
    UNROLL for (uint r = 0; r < RUNS; ++r) {
      runs[r] = read_run<true>(row, first + r * STEP < width ? first + r * STEP : 0, width);
    }
  }

  INLINE static void share_squares(const thread Run<T>* runs,
                                   uint first,
                                   uint width,
                                   threadgroup float* shares) {
    float sum = 0.0f;
    UNROLL for (uint r = 0; r < RUNS; ++r) {
      float values[RUN_VALUES];
      widen(runs[r], values);
      float squares = 0.0f;
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { squares = fma(values[i], values[i], squares); }
      sum += first + r * STEP < width ? squares : 0.0f;
    }
    sum = simd_sum(sum);
    if (first % (LANES * RUN_VALUES) == 0) shares[first / (LANES * RUN_VALUES)] = sum;
  }

  INLINE static float scale(const threadgroup float* shares, constant NormSumParams& params) {
    float sum = 0.0f;
    UNROLL for (uint s = 0; s < SIMDGROUPS; ++s) { sum += shares[s]; }
    return Norm::scale(sum, uint(params.width), float_param(params.eps));
  }

  INLINE static void add_normed(Run<T> x, float scale, Run<T> weight, thread float* sums) {
    float values[RUN_VALUES], weights[RUN_VALUES];
    widen(x, values);
    widen(weight, weights);
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
      sums[i] += Norm::weighed(values[i] * scale, weights[i]);
    }
  }
};

template <typename Norm, typename T, bool IS_PAIRED, bool HAS_NEXT, uint RUNS, uint SIMDGROUPS>
kernel void norm_sum(const device T* x [[buffer(0)]],
                     const device T* weight [[buffer(1)]],
                     const device T* residual [[buffer(2)]],
                     const device T* scale [[buffer(3)]],
                     const device T* x_weight [[buffer(4)]],
                     const device T* other [[buffer(5)]],
                     const device T* other_weight [[buffer(6)]],
                     const device T* next_weight [[buffer(7)]],
                     device T* normed [[buffer(8)]],
                     device T* y [[buffer(9)]],
                     constant NormSumParams& params [[buffer(10)]],
                     uint row [[threadgroup_position_in_grid]],
                     uint simdgroup [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {
  using Row = HeldRow<Norm, T, RUNS, SIMDGROUPS>;
  threadgroup float x_shares[SIMDGROUPS];
  threadgroup float other_shares[SIMDGROUPS];
  threadgroup float shares[SIMDGROUPS];
  threadgroup float y_shares[SIMDGROUPS];
  const uint width = uint(params.width);
  const uint first = (simdgroup * LANES + lane) * RUN_VALUES;
  const ulong start = row * ulong(width);

  Run<T> values[RUNS], weights[RUNS], residuals[RUNS];
  Run<T> x_weights[RUNS], others[RUNS], other_weights[RUNS], next_weights[RUNS];
  Row::read(x + start, first, width, values);
  if (IS_PAIRED) {
    Row::read(other + start, first, width, others);
    Row::read(x_weight, first, width, x_weights);
    Row::read(other_weight, first, width, other_weights);
  }
  Row::read(weight, first, width, weights);
  Row::read(residual + start, first, width, residuals);
  if (HAS_NEXT) Row::read(next_weight, first, width, next_weights);
  const float given_scale = float(scale[0]);

  if (IS_PAIRED) {
    Row::share_squares(values, first, width, x_shares);
    Row::share_squares(others, first, width, other_shares);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const float x_scale = Row::scale(x_shares, params);
    const float other_scale = Row::scale(other_shares, params);
    UNROLL for (uint r = 0; r < RUNS; ++r) {
      float sums[RUN_VALUES];
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] = 0.0f; }
      Row::add_normed(values[r], x_scale, x_weights[r], sums);
      Row::add_normed(others[r], other_scale, other_weights[r], sums);
      values[r] = narrow<T>(sums);
    }
  }

  Row::share_squares(values, first, width, shares);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const float norm_scale = Row::scale(shares, params);
  const float factor = params.has_scale != 0 ? given_scale : 1.0f;
  UNROLL for (uint r = 0; r < RUNS; ++r) {
    float sums[RUN_VALUES];
    widen(residuals[r], sums);
    Row::add_normed(values[r], norm_scale, weights[r], sums);
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] *= factor; }
    values[r] = narrow<T>(sums);
    const uint k = first + r * Row::STEP;
    if (k < width) write_run<true>(y + start, k, width, sums);
  }
  if (!HAS_NEXT) return;

  Row::share_squares(values, first, width, y_shares);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const float y_scale = Row::scale(y_shares, params);
  UNROLL for (uint r = 0; r < RUNS; ++r) {
    float sums[RUN_VALUES];
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] = 0.0f; }
    Row::add_normed(values[r], y_scale, next_weights[r], sums);
    const uint k = first + r * Row::STEP;
    if (k < width) write_run<true>(normed + start, k, width, sums);
  }
}
