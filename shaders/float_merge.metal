// Joins the splits of float_attend in a fixed order. A simdgroup takes a run of one head's values,
// and a lane takes a split, so that up to 32 of them cost one trip to memory.
#include "float_attention_params.h"
#include "run.h"

template <typename T, uint SIMDGROUPS>
kernel void float_merge(const device float* partial [[buffer(0)]],
                        device T* y [[buffer(1)]],
                        constant FloatAttentionParams& params [[buffer(2)]],
                        uint tile [[threadgroup_position_in_grid]],
                        uint simdgroup [[simdgroup_index_in_threadgroup]],
                        uint lane [[thread_index_in_simdgroup]]) {
  const uint size = uint(params.value_size);
  const uint splits = uint(params.splits.value);
  const uint run = tile * SIMDGROUPS + simdgroup;
  const uint row = quotient(run, params.value_runs);
  const uint column = run * RUN_VALUES - row * size;
  if (row >= uint(params.rows)) return;

  float largest = NO_SCORE;
  float total = 0.0f;
  float sums[RUN_VALUES];
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] = 0.0f; }
  for (uint split = lane; split < splits; split += LANES) {
    const device float* saved = partial + (ulong(row) * splits + split) * (size + SPLIT_EXTRAS);
    float values[RUN_VALUES];
    widen(read_run<true>(saved, column, size), values);
    const float own_largest = saved[size + SPLIT_LARGEST];
    const float own_total = saved[size + SPLIT_TOTAL];
    const float raised = max(largest, own_largest);
    const float fade = exp2(largest - raised);
    const float weight = exp2(own_largest - raised);
    largest = raised;
    total = fma(weight, own_total, total * fade);
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
      sums[i] = fma(weight, values[i], sums[i] * fade);
    }
  }

  const float fade = exp2(largest - simd_max(largest));
  total = simd_sum(total * fade);
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] = simd_sum(sums[i] * fade); }
  const float inverse = inverse_of_total(total);
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] *= inverse; }
  if (lane == 0) write_run<true>(y + ulong(row) * size, column, size, sums);
}
