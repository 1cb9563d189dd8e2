// Normalises and rotates the heads of several tokens. Keys and values go to their slots, and
// queries to `embedded`, [batch, key heads, tokens, group] rows. A team of TEAM lanes takes a head
// of one token, and each lane RUNS runs of it.
//
// WIDE promises that every row is aligned to 16 bytes, and that the rotation's halves are whole
// runs.
#include "float_attention_params.h"

// The column that rotation pairs with this one. It is the same one past the `turned` columns.
INLINE uint partner_of(uint column, uint turned) {
  return column >= turned      ? column
         : column < turned / 2 ? column + turned / 2
                               : column - turned / 2;
}

// The partners of the run from `column`, or with `turned` at 0 that run itself.
template <bool WIDE, typename T>
INLINE void read_partners(const device T* row, uint column, uint turned, thread float* values) {
  if (WIDE) return widen(read_run<true>(row, partner_of(column, turned), 0), values);
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
    values[i] = float(row[partner_of(column + i, turned)]);
  }
}

// Past the `turned` columns it reads the first, and nothing comes of that.
template <bool WIDE, typename T>
INLINE void read_angles(const device T* row, uint column, uint turned, thread float* values) {
  if (WIDE) return widen(read_run<true>(row, column < turned ? column : 0, 0), values);
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
    values[i] = float(row[column + i < turned ? column + i : 0]);
  }
}

INLINE ulong offset_of_token(constant HeadStrides& strides, uint sequence, uint head, uint token) {
  return offset_of_head(strides, sequence, head) + token * ulong(uint(strides.token));
}

template <typename T, bool WIDE, uint TEAM, uint RUNS, uint SIMDGROUPS>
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
  const uint own_row = ((tile * SIMDGROUPS + simdgroup) * LANES + lane) / TEAM;
  // Spare teams repeat the last row.
  const uint row = min(own_row, uint(params.embedded_rows) - 1);
  const uint head_token = row / members;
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
  const float one = params.norm_one_plus != 0 ? 1.0f : 0.0f;

  float results[RUNS][RUN_VALUES];
  float squares = 0.0f;
  UNROLL for (uint r = 0; r < RUNS; ++r) {
    const uint own_column = (r * TEAM + lane % TEAM) * RUN_VALUES;
    const uint column = min(own_column, size - RUN_VALUES);
    thread float* own = results[r];
    float partners[RUN_VALUES], cosine[RUN_VALUES], sine[RUN_VALUES];
    read_partners<WIDE>(x, column, 0, own);
    read_partners<WIDE>(x, column, turned, partners);
    read_angles<WIDE>(cosines + angles, column, turned, cosine);
    read_angles<WIDE>(sines + angles, column, turned, sine);
    if (has_norm) {
      float gains[RUN_VALUES], partner_gains[RUN_VALUES];
      read_partners<WIDE>(norm, column, 0, gains);
      read_partners<WIDE>(norm, column, turned, partner_gains);
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        squares += own_column < size ? own[i] * own[i] : 0.0f;
        own[i] *= gains[i] + one;
        partners[i] *= partner_gains[i] + one;
      }
    }
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
      const uint place = WIDE ? column : column + i;
      const float crossed = partners[i] * (place < turned / 2 ? -sine[i] : sine[i]);
      own[i] = place < turned ? fma(own[i], cosine[i], crossed) : own[i];
    }
  }
  const float mean = sum_across<1, TEAM>(squares) *
                     float_param(is_value ? params.inverse_value_size : params.inverse_key_size);
  const float scale = has_norm ? rsqrt(mean + float_param(params.eps)) : 1.0f;

  if (row != own_row || !(is_query || is_room_at(length, params))) return;
  device T* out = embedded + ulong(head_token * group + min(member, group - 1)) * size;
  if (!is_query) {
    const ulong slot = cache_head * ulong(params.capacity) + slot_of(uint(length) + token, params);
    out = (is_value ? value_cache : key_cache) + slot * size;
  }
  UNROLL for (uint r = 0; r < RUNS; ++r) {
    const uint column = (r * TEAM + lane % TEAM) * RUN_VALUES;
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { results[r][i] *= scale; }
    if (column < size) write_run<true>(out, column, size, results[r]);
  }
}
