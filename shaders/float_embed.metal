// Normalises and rotates the heads of several tokens. Keys and values go to their slots, and
// queries to `embedded`, [batch, key heads, tokens, group] rows. A simdgroup takes a head of one
// token.
#include "turn.h"

template <typename T, uint LANE_VALUES, uint SIMDGROUPS>
kernel void float_embed(const device T* queries [[buffer(0)]],
                        device T* key_cache [[buffer(1)]],
                        device T* value_cache [[buffer(2)]],
                        const device long* lengths [[buffer(3)]],
                        const device T* keys [[buffer(4)]],
                        const device T* values [[buffer(5)]],
                        const device T* cosines [[buffer(6)]],
                        const device T* sines [[buffer(7)]],
                        const device T* query_norm [[buffer(8)]],
                        const device T* key_norm [[buffer(9)]],
                        const device T* value_norm [[buffer(10)]],
                        device T* embedded [[buffer(11)]],
                        constant FloatAttentionParams& params [[buffer(12)]],
                        uint tile [[threadgroup_position_in_grid]],
                        uint simdgroup [[simdgroup_index_in_threadgroup]],
                        uint lane [[thread_index_in_simdgroup]]) {
  const long length = lengths[0];
  const uint group = uint(params.group);
  const uint tokens = uint(params.tokens);
  // A key head's queries come first, and then its key and its value.
  const uint members = group + (params.has_token != 0 ? 2 : 0);
  const uint row = tile * SIMDGROUPS + simdgroup;
  const uint head_token = row / members;
  if (head_token * group >= uint(params.rows)) return;
  const uint member = row - head_token * members;
  const uint cache_head = head_token / tokens;
  const uint token = head_token - cache_head * tokens;
  const uint sequence = quotient(cache_head, params.key_heads);
  const uint key_head = cache_head - sequence * uint(params.key_heads.value);
  const bool is_query = member < group;
  const bool is_value = member > group;

  const device T* x = queries + offset_of_token(params.queries, sequence,
                                                key_head * group + min(member, group - 1), token);
  const device T* norm = query_norm;
  bool has_norm = params.has_query_norm != 0;
  if (is_value) {
    x = values + offset_of_token(params.values, sequence, key_head, token);
    norm = value_norm;
    has_norm = params.has_value_norm != 0;
  } else if (!is_query) {
    x = keys + offset_of_token(params.keys, sequence, key_head, token);
    norm = key_norm;
    has_norm = params.has_key_norm != 0;
  }
  const uint size = uint(is_value ? params.value_size : params.key_size);
  const uint turned = is_value ? 0 : uint(params.turned);
  const ulong angles = sequence * ulong(params.angles_stride) + token * ulong(turned);

  float results[LANE_VALUES];
  float squares = 0.0f;
  UNROLL for (uint i = 0; i < LANE_VALUES; ++i) {
    const uint column = i * LANES + lane;
    Turn turn = turn_of(min(column, size - 1), cosines + angles, sines + angles, turned);
    if (has_norm) turn = weighed(turn, norm, true, params.norm_one_plus != 0);
    const float own = float(x[turn.column]);
    const float partner = float(x[turn.partner]);
    results[i] = own * turn.own_factor;
    if (column < turned) results[i] = fma(partner, turn.partner_factor, results[i]);
    squares += column < size ? own * own : 0.0f;
  }
  float scale = 1.0f;
  if (has_norm) {
    const long inverse_size = is_value ? params.inverse_value_size : params.inverse_key_size;
    scale = rsqrt(fma(simd_sum(squares), float_param(inverse_size), float_param(params.eps)));
  }

  device T* out = embedded + ulong(head_token * group + min(member, group - 1)) * size;
  if (!is_query) {
    if (!is_room_at(length, params)) return;
    const ulong slot = cache_head * ulong(params.capacity) + slot_of(uint(length) + token, params);
    out = (is_value ? value_cache : key_cache) + slot * size;
  }
  UNROLL for (uint i = 0; i < LANE_VALUES; ++i) {
    if (i * LANES + lane < size) out[i * LANES + lane] = static_cast<T>(results[i] * scale);
  }
}
