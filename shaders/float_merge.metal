// Joins the splits of attention in a fixed order. A team of lanes takes a run of one head's values,
// and a lane takes a split, so that as many as the team has lanes cost one trip to memory.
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
  const uint team = 1u << uint(params.merge_bits);
  const uint member = lane & (team - 1);
  const uint own_run = ((tile * SIMDGROUPS + simdgroup) * LANES + lane) >> uint(params.merge_bits);
  // Spare teams repeat the last run.
  const uint run = min(own_run, uint(params.rows) * uint(params.value_runs.value) - 1);
  const uint row = quotient(run, params.value_runs);
  const uint column = run * RUN_VALUES - row * size;

  float largest = NO_SCORE;
  float total = 0.0f;
  float sums[RUN_VALUES];
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] = 0.0f; }
  for (uint split = member; split < splits; split += team) {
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

  float peak = largest;
  for (uint distance = team / 2; distance > 0; distance /= 2) {
    peak = max(peak, simd_shuffle_xor(peak, ushort(distance)));
  }
  const float fade = exp2(largest - peak);
  total *= fade;
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] *= fade; }
  for (uint distance = team / 2; distance > 0; distance /= 2) {
    total += simd_shuffle_xor(total, ushort(distance));
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
      sums[i] += simd_shuffle_xor(sums[i], ushort(distance));
    }
  }
  const float inverse = inverse_of_total(total);
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { sums[i] *= inverse; }
  if (member == 0 && run == own_run) write_run<true>(y + ulong(row) * size, column, size, sums);
}
