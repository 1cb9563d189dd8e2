// What the kernels that choose a token share: an order on floats, reductions over a threadgroup,
// and the record of the choice.
#include "common.h"

constant constexpr uint CHOICE_SIMDGROUPS = 8;
constant constexpr uint CHOICE_THREADS = CHOICE_SIMDGROUPS * LANES;

constant constexpr int NO_TOKEN = -1;

struct ChoiceParams {
  long rows;
  long vocabulary;
  long stride;  // of the logits, in values
  long ends;
  long padding;
  long tiles;  // the first kernel's threadgroups for each row
};

// A key is an integer that orders floats as torch does: NaN highest, and both zeros alike.
constant constexpr uint KEY_OF_ZERO = 0x80000000u;

INLINE uint key_of(float value) {
  const uint bits = as_type<uint>(value);
  if (value != value) return ~0u;
  return bits < KEY_OF_ZERO ? bits + KEY_OF_ZERO : 0u - bits;
}

INLINE float value_of(uint key) {
  return as_type<float>(key >= KEY_OF_ZERO ? key - KEY_OF_ZERO : 0u - key);
}

// The highest key so far, with the lowest token that has it.
struct Best {
  uint key;
  uint token;
};

INLINE Best no_best() {
  return {0u, ~0u};
}

INLINE Best better(Best a, Best b) {
  const uint key = max(a.key, b.key);
  return {key, min(a.key == key ? a.token : ~0u, b.key == key ? b.token : ~0u)};
}

INLINE Best simd_best(Best own) {
  const uint key = simd_max(own.key);
  return {key, ~simd_max(own.key == key ? ~own.token : 0u)};
}

// A thread's place in its threadgroup. All of them must call a function that takes this.
struct Group {
  uint simdgroup;
  uint lane;
  threadgroup uint* shares;  // a word for each simdgroup
};

INLINE uint thread_of(Group group) {
  return group.simdgroup * LANES + group.lane;
}

// Lane s gets simdgroup s's value, and the lanes left over get zero.
INLINE uint share_among(Group group, uint value) {
  if (group.lane == 0) group.shares[group.simdgroup] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const uint share = group.lane < CHOICE_SIMDGROUPS ? group.shares[group.lane] : 0u;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return share;
}

template <typename T>
INLINE T group_sum(Group group, T own) {
  return simd_sum(as_type<T>(share_among(group, as_type<uint>(simd_sum(own)))));
}

INLINE uint group_max(Group group, uint own) {
  return simd_max(share_among(group, simd_max(own)));
}

INLINE Best group_best(Group group, Best own) {
  const uint key = group_max(group, own.key);
  return {key, ~group_max(group, own.key == key ? ~own.token : 0u)};
}

// What `record` needs. It is read before the choice is made, to save a trip to memory after it.
template <typename Id>
struct Sequence {
  Id has_ended;  // in the first thread alone, which later writes it
  Id own_end;
};

template <typename Id>
INLINE Sequence<Id> read_sequence(const device Id* chosen,
                                  const device Id* ends,
                                  uint row,
                                  constant ChoiceParams& params,
                                  Group group) {
  return {thread_of(group) == 0 ? chosen[params.rows + row] : Id(0),
          group.lane < uint(params.ends) ? ends[group.lane] : Id(NO_TOKEN)};
}

template <typename Id>
INLINE void record(Id token,
                   Sequence<Id> sequence,
                   device Id* chosen,
                   const device Id* ends,
                   uint row,
                   constant ChoiceParams& params,
                   Group group) {
  if (group.simdgroup > 0) return;
  bool has_ended = sequence.has_ended != 0 || token == sequence.own_end || token == NO_TOKEN;
  for (uint i = LANES + group.lane; i < uint(params.ends); i += LANES) {
    if (token == ends[i]) has_ended = true;
  }
  const uint any_has_ended = simd_max(uint(has_ended));
  if (group.lane > 0) return;
  const bool is_padded = sequence.has_ended != 0 && params.padding >= 0 && token != NO_TOKEN;
  chosen[row] = is_padded ? Id(params.padding) : token;
  chosen[params.rows + row] = Id(any_has_ended);
}
