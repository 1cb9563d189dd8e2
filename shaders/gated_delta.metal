// The gated delta rule, token after token, with the state in registers from the first to the last.
//
// The columns of a head's state never meet, so a team of TEAM lanes takes two of them, and each
// lane ROWS of their rows. Tokens come in chunks: each team brings one token into threadgroup
// memory, and then all teams go through the chunk. A single token thus costs one trip to memory.
//
// A lane has its own column first, and its neighbour's second. It finishes the sums of that one
// alone.
#include "counted.h"
#include "gate.h"
#include "run.h"
#include "softplus.h"
#include "strided_rows.h"

struct GatedDeltaParams {
  long tokens;
  long key_heads;
  long group;  // the value heads to each key head
  long key_size;
  long value_size;
  // [sequences, tokens, key heads] rows of `group`.
  StridedRows decay;
  StridedRows strength;
  long eps;
  long has_count;
};

// With more, an Apple GPU would spill.
constant constexpr uint ROWS = RUN_VALUES;
constant constexpr uint QUADS = ROWS / 4;
constant constexpr uint COLUMNS = 2;

// A token's numbers, which make one word.
enum : uint { DECAY, STRENGTH, QUERY_DOT_KEY };

// Over the lanes of a team that are a multiple of APART from this one.
template <uint TEAM, uint APART = 1>
INLINE float team_total(float value) {
  UNROLL for (uint distance = TEAM / 2; distance >= APART; distance /= 2) {
    value += simd_shuffle_xor(value, ushort(distance));
  }
  return value;
}

// Rows past the head's end are zero.
template <typename T>
INLINE void read_rows(const device T* head, uint first_row, uint size, thread float* rows) {
  widen(read_run<true>(head, min(first_row, size - ROWS), size), rows);
  UNROLL for (uint i = 0; i < ROWS; ++i) { rows[i] = first_row < size ? rows[i] : 0.0f; }
}

// A team's lanes have their quads side by side, and so in different banks.
template <uint TEAM>
INLINE void stage_rows(threadgroup uint4* quads, thread float* rows, float scale) {
  UNROLL for (uint i = 0; i < ROWS; ++i) { rows[i] *= scale; }
  UNROLL for (uint q = 0; q < QUADS; ++q) {
    quads[q * TEAM] = uint4(as_type<uint>(rows[4 * q]), as_type<uint>(rows[4 * q + 1]),
                            as_type<uint>(rows[4 * q + 2]), as_type<uint>(rows[4 * q + 3]));
  }
}

template <uint TEAM>
INLINE void staged_rows(const threadgroup uint4* quads, thread float* rows) {
  UNROLL for (uint q = 0; q < QUADS; ++q) {
    const uint4 quad = quads[q * TEAM];
    UNROLL for (uint i = 0; i < 4; ++i) { rows[4 * q + i] = as_type<float>(uint(quad[i])); }
  }
}

// In two chains, since each multiply-add waits for the one before it.
INLINE float dot_of_rows(const thread float* one, const thread float* other) {
  float even = 0.0f, odd = 0.0f;
  UNROLL for (uint i = 0; i < ROWS; i += 2) {
    even = fma(one[i], other[i], even);
    odd = fma(one[i + 1], other[i + 1], odd);
  }
  return even + odd;
}

// With the lane's own column of the state.
template <uint TEAM>
INLINE float dot_of_column(const thread float* rows,
                           const thread float* own,
                           const thread float* other) {
  return team_total<TEAM, COLUMNS>(dot_of_rows(rows, own) +
                                   simd_shuffle_xor(dot_of_rows(rows, other), ushort(1)));
}

INLINE ulong offset_of_gate(constant StridedRows& gates, uint sequence, uint token, uint key_head) {
  return sequence * ulong(gates.outer_stride) + token * ulong(gates.middle_stride) +
         key_head * ulong(gates.inner_stride);
}

template <typename T, typename Parameter, uint TEAM, uint SIMDGROUPS>
kernel void gated_delta(const device T* qkv [[buffer(0)]],
                        device float* state [[buffer(1)]],
                        const device T* decays [[buffer(2)]],
                        const device T* strengths [[buffer(3)]],
                        const device Parameter* log_rates [[buffer(4)]],
                        const device Parameter* decay_biases [[buffer(5)]],
                        const device long* given_count [[buffer(6)]],
                        device T* y [[buffer(7)]],
                        constant GatedDeltaParams& params [[buffer(8)]],
                        uint tile [[threadgroup_position_in_grid]],
                        uint simdgroup [[simdgroup_index_in_threadgroup]],
                        uint lane [[thread_index_in_simdgroup]]) {
  // And so the tokens of a chunk.
  constexpr uint TEAMS = SIMDGROUPS * LANES / TEAM;
  constexpr uint WIDTH = TEAMS * COLUMNS;
  constexpr uint LANE_VALUES = (WIDTH + TEAM - 1) / TEAM;
  threadgroup uint4 queries[TEAMS * QUADS * TEAM];
  threadgroup uint4 keys[TEAMS * QUADS * TEAM];
  threadgroup float values[TEAMS * WIDTH];
  threadgroup uint4 numbers[TEAMS];

  const uint tokens = uint(params.tokens);
  const uint key_size = uint(params.key_size);
  const uint value_size = uint(params.value_size);
  const uint group = uint(params.group);
  const uint key_heads = uint(params.key_heads);
  const uint heads = key_heads * group;
  const uint tiles = divide_up(value_size, WIDTH);
  const uint sequence = tile / tiles / heads;
  const uint head = tile / tiles % heads;
  const uint key_head = head / group;
  const uint team = (simdgroup * LANES + lane) / TEAM;
  const uint member = lane % TEAM;
  const uint first_column = tile % tiles * WIDTH;
  const uint first_row = member * ROWS;
  const bool is_odd = member % COLUMNS != 0;
  // A spare team still brings its tokens in.
  const bool has_columns = first_column + team * COLUMNS < value_size;
  const uint column = min(first_column + team * COLUMNS, value_size - COLUMNS);
  const ulong key_width = key_heads * ulong(key_size);
  const ulong value_width = heads * ulong(value_size);
  const ulong first_token = sequence * ulong(tokens);
  const bool has_state = has_columns && first_row < key_size;
  const uint pitch = value_size / COLUMNS;
  const ulong state_row = tile / tiles * ulong(key_size) + min(first_row, key_size - ROWS);
  device uint2* own_state =
      reinterpret_cast<device uint2*>(state + state_row * value_size + column);

  float memory[COLUMNS][ROWS];
  UNROLL for (uint r = 0; r < ROWS; ++r) { memory[0][r] = memory[1][r] = 0.0f; }
  if (has_state) {
    UNROLL for (uint r = 0; r < ROWS; ++r) {
      const uint2 pair = own_state[r * pitch];
      memory[0][r] = as_type<float>(is_odd ? uint(pair.y) : uint(pair.x));
      memory[1][r] = as_type<float>(is_odd ? uint(pair.x) : uint(pair.y));
    }
  }
  const Parameter log_rate = log_rates[head];
  const Parameter decay_bias = decay_biases[head];
  const Counted counted = counted_of(given_count, params.has_count, tokens);

  float query[ROWS], key[ROWS];
  for (uint first = 0, count = 0; first < tokens; first += count) {
    // A chunk ends where the state is wanted.
    count = min(TEAMS, (first < counted.tokens ? counted.tokens : tokens) - first);
    const uint token = min(first + team, tokens - 1);
    const device T* row = qkv + (first_token + token) * (2 * key_width + value_width);
    read_rows(row + key_head * key_size, first_row, key_size, query);
    read_rows(row + key_width + key_head * key_size, first_row, key_size, key);
    const device T* value = row + 2 * key_width + head * value_size;
    T own_values[LANE_VALUES];
    UNROLL for (uint i = 0; i < LANE_VALUES; ++i) {
      own_values[i] = value[min(first_column + i * TEAM + member, value_size - 1)];
    }
    const uint place = head - key_head * group;
    const T decay = decays[offset_of_gate(params.decay, sequence, token, key_head) + place];
    const T strength =
        strengths[offset_of_gate(params.strength, sequence, token, key_head) + place];

    const float eps = float_param(params.eps);
    const float query_scale =
        rsqrt(team_total<TEAM>(dot_of_rows(query, query)) + eps) * rsqrt(float(key_size));
    const float key_scale = rsqrt(team_total<TEAM>(dot_of_rows(key, key)) + eps);
    const float query_dot_key = team_total<TEAM>(dot_of_rows(query, key)) * query_scale * key_scale;
    const float decayed = exp(-exp(float(log_rate)) * softplus(float(decay) + float(decay_bias)));
    const uint4 own_numbers =
        uint4(as_type<uint>(decayed), as_type<uint>(logistic(float(strength))),
              as_type<uint>(counted.fits ? query_dot_key : NAN), 0u);
    if (first > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    stage_rows<TEAM>(queries + team * QUADS * TEAM + member, query, query_scale);
    stage_rows<TEAM>(keys + team * QUADS * TEAM + member, key, key_scale);
    UNROLL for (uint i = 0; i < LANE_VALUES; ++i) {
      if (member < WIDTH) values[team * WIDTH + i * TEAM + member] = float(own_values[i]);
    }
    if (member == 0) numbers[team] = own_numbers;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Each token waits for the one before, so this loop has no branch, and reads its keys ahead. A
    // pair of lanes keeps a token's results.
    float results[LANE_VALUES], next_key[ROWS];
    UNROLL for (uint i = 0; i < LANE_VALUES; ++i) { results[i] = 0.0f; }
    staged_rows<TEAM>(keys + member, next_key);
    for (uint t = 0; t < count; ++t) {
      UNROLL for (uint r = 0; r < ROWS; ++r) { key[r] = next_key[r]; }
      staged_rows<TEAM>(queries + t * QUADS * TEAM + member, query);
      const uint4 given = numbers[t];
      const float fade = as_type<float>(uint(given[DECAY]));
      const float wanted = values[t * WIDTH + team * COLUMNS + member % COLUMNS];
      // The query reads the old state too, so that both sums cross the team together.
      const float recalled = dot_of_column<TEAM>(key, memory[0], memory[1]);
      const float answered = dot_of_column<TEAM>(query, memory[0], memory[1]);
      staged_rows<TEAM>(keys + (t + 1) % TEAMS * QUADS * TEAM + member, next_key);
      const float change = as_type<float>(uint(given[STRENGTH])) * fma(-fade, recalled, wanted);
      const float other_change = simd_shuffle_xor(change, ushort(1));
      UNROLL for (uint r = 0; r < ROWS; ++r) {
        memory[0][r] = fma(key[r], change, fade * memory[0][r]);
        memory[1][r] = fma(key[r], other_change, fade * memory[1][r]);
      }
      const float result = fma(as_type<float>(uint(given[QUERY_DOT_KEY])), change, fade * answered);
      UNROLL for (uint i = 0; i < LANE_VALUES; ++i) {
        results[i] = t == (i * TEAM + member) / COLUMNS ? result : results[i];
      }
    }

    device T* out = y + (first_token + first) * value_width + head * value_size + column;
    UNROLL for (uint i = 0; i < LANE_VALUES; ++i) {
      const uint t = (i * TEAM + member) / COLUMNS;
      if (has_columns && t < count) {
        out[t * value_width + member % COLUMNS] = static_cast<T>(results[i]);
      }
    }
    if (first + count == counted.tokens && has_state) {
      UNROLL for (uint r = 0; r < ROWS; ++r) {
        const uint own = as_type<uint>(memory[0][r]), other = as_type<uint>(memory[1][r]);
        own_state[r * pitch] = uint2(is_odd ? other : own, is_odd ? own : other);
      }
    }
  }
}
