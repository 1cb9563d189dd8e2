// Takes each query into the space of the keys' codes, for kv_attend_tile. A simdgroup takes one.
#include "kv_params.h"
#include "kv_rotation.h"

template <typename T, uint SIZE, uint SIMDGROUPS>
kernel void kv_queries(const device T* queries [[buffer(0)]],
                       const device float* rotation [[buffer(1)]],
                       const device float* key_mean [[buffer(2)]],
                       const device float* key_gain [[buffer(3)]],
                       device float* rotated [[buffer(4)]],
                       constant AttentionParams& params [[buffer(5)]],
                       uint tile [[threadgroup_position_in_grid]],
                       uint simdgroup [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
  using Own = Pairs<SIZE>;
  using Rotate = Rotation<SIZE, SIMDGROUPS, SIMDGROUPS>;
  threadgroup float room[Rotate::ROOM_FLOATS];

  const uint place = tile * SIMDGROUPS + simdgroup;
  const uint row = min(place, uint(params.queries.count) - 1);
  const uint group = uint(params.queries.middle_size) / uint(params.key_heads);
  const ulong channel = row / uint(params.queries.inner_size) / group * ulong(SIZE);
  float own[Own::COUNT];
  const float mean_score = simd_sum(
      read_query<Rotate>(own, queries + offset_of_row(row, params.queries), key_mean + channel,
                         key_gain + channel, rotation, float_param(params.scale) * LOG2_E, lane));
  Rotate::mix(own, rotation, room, simdgroup, lane);
  if (place != row) return;

  device float* out = rotated + row * ulong(SIZE + QUERY_EXTRAS);
  UNROLL for (uint i = 0; i < Own::COUNT; ++i) {
    if (Own::has(i, lane)) out[Own::coordinate(i, lane)] = own[i];
  }
  if (lane == 0) out[SIZE] = mean_score;
}
