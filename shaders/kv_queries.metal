// Takes each query into the space of the keys' codes. A threadgroup takes one.
#include "kv_params.h"
#include "kv_rotation.h"

template <typename T, uint SIZE, uint SIMDGROUPS>
kernel void kv_queries(const device T* queries [[buffer(0)]],
                       const device float* rotation [[buffer(1)]],
                       const device float* key_mean [[buffer(2)]],
                       const device float* key_gain [[buffer(3)]],
                       device float* rotated [[buffer(4)]],
                       constant AttentionParams& params [[buffer(5)]],
                       uint row [[threadgroup_position_in_grid]],
                       uint simdgroup [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
  using Rotate = Rotation<SIZE, SIMDGROUPS>;
  threadgroup float vector[SIZE];
  threadgroup float parts[Rotate::PART_FLOATS];
  threadgroup float offsets[SIMDGROUPS];

  const uint thread_index = simdgroup * LANES + lane;
  const uint coordinate = min(thread_index, SIZE - 1);
  const uint group = uint(params.queries.middle_size) / uint(params.key_heads);
  const ulong channel = row / uint(params.queries.inner_size) / group * ulong(SIZE) + coordinate;
  const float own =
      float(queries[offset_of_row(row, params.queries) + coordinate]) * float_param(params.scale);
  const float offset = simd_sum(thread_index < SIZE ? own * key_mean[channel] : 0.0f);
  if (lane == 0) offsets[simdgroup] = offset;
  Rotate::apply(own / key_gain[channel], rotation, vector, parts, simdgroup, lane);

  if (simdgroup != 0) return;
  device float* out = rotated + row * ulong(SIZE + QUERY_EXTRAS);
  float sum = 0.0f;
  float largest = 0.0f;
  for (uint i = lane; i < SIZE; i += LANES) {
    const float value = Rotate::total(parts, i);
    out[i] = value;
    sum += value;
    largest = max(largest, fabs(value));
  }
  sum = simd_sum(sum);
  largest = simd_max(largest);
  const float mean_score = simd_sum(lane < SIMDGROUPS ? offsets[lane] : 0.0f);
  if (lane != 0) return;
  out[SIZE + QUERY_MEAN_SCORE] = mean_score;
  out[SIZE + QUERY_SUM] = sum;
  out[SIZE + QUERY_LARGEST] = largest;
}
