// Joins a query's splits in a fixed order, and rotates the result back. A threadgroup takes one.
#include "kv_params.h"
#include "kv_rotation.h"

template <typename T, uint SIZE, uint SIMDGROUPS>
kernel void kv_merge(const device float* partial [[buffer(0)]],
                     const device long* length [[buffer(1)]],
                     const device float* rotation [[buffer(2)]],
                     const device T* sinks [[buffer(3)]],
                     device T* y [[buffer(4)]],
                     constant AttentionParams& params [[buffer(5)]],
                     uint row [[threadgroup_position_in_grid]],
                     uint simdgroup [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {
  using Rotate = Rotation<SIZE, SIMDGROUPS>;
  constexpr uint STRIDE = SIZE + SPLIT_EXTRAS;
  threadgroup float vector[SIZE];
  threadgroup float parts[Rotate::PART_FLOATS];

  const uint splits = uint(params.splits);
  const uint heads = uint(params.queries.middle_size);
  const uint tokens = uint(params.queries.inner_size);
  const uint head = row / tokens % heads;
  const device float* own = partial + row * ulong(splits) * STRIDE;

  const float sink = params.has_sinks != 0 ? float(sinks[head]) : -INFINITY;
  float largest = max(sink, NO_SCORE);
  for (uint s = lane; s < splits; s += LANES) largest = max(largest, own[s * STRIDE + SIZE]);
  largest = simd_max(largest);
  float total = 0.0f;
  for (uint s = lane; s < splits; s += LANES) {
    total = fma(exp(own[s * STRIDE + SIZE] - largest), own[s * STRIDE + SIZE + 1], total);
  }
  total = simd_sum(total) + exp(sink - largest);

  float sums[Rotate::STEPS];
  UNROLL for (uint i = 0; i < Rotate::STEPS; ++i) { sums[i] = 0.0f; }
  for (uint s = simdgroup; s < splits; s += SIMDGROUPS) {
    Rotate::add_row(sums, exp(own[s * STRIDE + SIZE] - largest), own + s * STRIDE, lane);
  }
  Rotate::publish(sums, parts, simdgroup, lane);

  const uint thread_index = simdgroup * LANES + lane;
  const float sum = Rotate::total(parts, min(thread_index, SIZE - 1));
  Rotate::apply(total == 0.0f ? 0.0f : sum / total, rotation + SIZE * SIZE, vector, parts,
                simdgroup, lane);
  if (thread_index >= SIZE) return;
  const bool has_no_answer = length[0] != 0 && is_lost(length[0], params);
  const ulong out_row = (ulong(row / tokens / heads) * tokens + row % tokens) * heads + head;
  y[out_row * SIZE + thread_index] =
      static_cast<T>(has_no_answer ? NAN : Rotate::total(parts, thread_index));
}
