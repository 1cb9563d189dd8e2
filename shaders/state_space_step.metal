// One token of Mamba-2's selective state space. A simdgroup takes one row of a head's state.
#include "softplus.h"

// In values.
struct SequenceStrides {
  long x;
  long time_step;
  long inward;
  long outward;
};

struct StateSpaceParams {
  long rows;  // of the whole batch
  long heads;
  long head_size;
  long state_size;
  long group;  // the heads that share a row of `inward` and of `outward`
  SequenceStrides strides;
};

template <typename T, typename Parameter, uint SIMDGROUPS>
kernel void state_space_step(const device T* x [[buffer(0)]],
                             device float* state [[buffer(1)]],
                             const device T* time_steps [[buffer(2)]],
                             const device T* inward [[buffer(3)]],
                             const device T* outward [[buffer(4)]],
                             const device Parameter* log_rates [[buffer(5)]],
                             const device Parameter* step_biases [[buffer(6)]],
                             const device Parameter* skips [[buffer(7)]],
                             device T* y [[buffer(8)]],
                             constant StateSpaceParams& params [[buffer(9)]],
                             uint tile [[threadgroup_position_in_grid]],
                             uint simdgroup [[simdgroup_index_in_threadgroup]],
                             uint lane [[thread_index_in_simdgroup]]) {
  // So the usual state of 128 takes one trip to memory.
  constexpr uint AT_ONCE = 4;
  const uint row = tile * SIMDGROUPS + simdgroup;
  if (row >= uint(params.rows)) return;
  const uint size = uint(params.state_size);
  const uint sequence_rows = uint(params.heads) * uint(params.head_size);
  const ulong sequence = row / sequence_rows;
  const uint channel = row % sequence_rows;
  const uint head = channel / uint(params.head_size);
  const ulong shared = head / uint(params.group) * ulong(size);
  const device T* ins = inward + sequence * ulong(params.strides.inward) + shared;
  const device T* outs = outward + sequence * ulong(params.strides.outward) + shared;
  device float* memory = state + row * ulong(size);

  const T input = x[sequence * ulong(params.strides.x) + channel];
  const T given_step = time_steps[sequence * ulong(params.strides.time_step) + head];
  const Parameter log_rate = log_rates[head], step_bias = step_biases[head], skip = skips[head];
  float sum = 0.0f;
  for (uint first = lane; first < size; first += AT_ONCE * LANES) {
    float old[AT_ONCE], in[AT_ONCE], out[AT_ONCE];
    UNROLL for (uint i = 0; i < AT_ONCE; ++i) {
      // Past the end a lane reads its first place again, which no other lane writes.
      const uint n = first + i * LANES < size ? first + i * LANES : first;
      old[i] = memory[n];
      in[i] = float(ins[n]);
      out[i] = float(outs[n]);
    }
    const float time_step = softplus(float(given_step) + float(step_bias));
    const float fade = exp(-exp(float(log_rate)) * time_step);
    UNROLL for (uint i = 0; i < AT_ONCE; ++i) {
      const float updated = fma(time_step * float(input), in[i], fade * old[i]);
      if (first + i * LANES < size) {
        memory[first + i * LANES] = updated;
        sum = fma(updated, out[i], sum);
      }
    }
  }
  sum = simd_sum(sum);
  if (lane == 0) y[row] = static_cast<T>(fma(float(skip), float(input), sum));
}
