// Joins a query's splits in a fixed order, and rotates the result back. A threadgroup takes one.
#include "kv_params.h"
#include "kv_rotation.h"

// Values weighted by 2^(score - largest), and the sum of those weights.
template <uint SIZE>
struct Weighted {
  float sums[Pairs<SIZE>::COUNT];
  float largest;
  float total;
};

// From a split in device memory, or from a simdgroup's in threadgroup memory.
template <uint SIZE, typename Pointer>
INLINE Weighted<SIZE> read_weighted(Pointer saved, uint lane) {
  Weighted<SIZE> part;
  UNROLL for (uint i = 0; i < Pairs<SIZE>::COUNT; ++i) {
    part.sums[i] = saved[Pairs<SIZE>::clamped(i, lane)];
  }
  part.largest = saved[SIZE + SPLIT_LARGEST];
  part.total = saved[SIZE + SPLIT_TOTAL];
  return part;
}

// Adds parts `first`, `first + step` and so on, below `end`. It loads AHEAD of them at once.
template <uint AHEAD, uint SIZE, typename Pointer>
INLINE void join(
    thread Weighted<SIZE>& whole, Pointer saved, uint first, uint step, uint end, uint lane) {
  constexpr uint COUNT = Pairs<SIZE>::COUNT;
  NO_UNROLL for (; first < end; first += AHEAD * step) {
    Weighted<SIZE> parts[AHEAD];
    float largest = whole.largest;
    UNROLL for (uint a = 0; a < AHEAD; ++a) {
      const uint index = min(first + a * step, end - 1);
      parts[a] = read_weighted<SIZE>(saved + index * (SIZE + SPLIT_EXTRAS), lane);
      if (first + a * step >= end) parts[a].largest = -INFINITY;
      largest = max(largest, parts[a].largest);
    }
    const float fade = exp2(whole.largest - largest);
    whole.largest = largest;
    whole.total *= fade;
    UNROLL for (uint i = 0; i < COUNT; ++i) { whole.sums[i] *= fade; }
    UNROLL for (uint a = 0; a < AHEAD; ++a) {
      const float weight = exp2(parts[a].largest - largest);
      whole.total = fma(weight, parts[a].total, whole.total);
      UNROLL for (uint i = 0; i < COUNT; ++i) {
        whole.sums[i] = fma(weight, parts[a].sums[i], whole.sums[i]);
      }
    }
  }
}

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
  using Own = Pairs<SIZE>;
  using Rotate = Rotation<SIZE, 1, SIMDGROUPS>;
  constexpr uint STRIDE = SIZE + SPLIT_EXTRAS;
  constexpr uint AHEAD = Own::COUNT <= 4 ? 8 : Own::COUNT <= 8 ? 4 : 1;
  threadgroup float others[SIMDGROUPS * STRIDE];
  threadgroup float room[Rotate::ROOM_FLOATS];

  // These loads make their trip to memory together with the splits'.
  const long held = length[0];
  const uint heads = uint(params.queries.middle_size);
  const uint tokens = uint(params.queries.inner_size);
  const uint head = row / tokens % heads;
  const T given_sink = sinks[params.has_sinks != 0 ? head : 0];
  float factors[Own::COUNT];
  Weighted<SIZE> whole;
  UNROLL for (uint i = 0; i < Own::COUNT; ++i) {
    factors[i] = Rotate::factor(rotation, Own::clamped(i, lane));
    whole.sums[i] = 0.0f;
  }
  whole.largest = NO_SCORE;
  whole.total = 0.0f;
  join<AHEAD>(whole, partial + offset_of_split(row, 0, SIZE, params), simdgroup, SIMDGROUPS,
              uint(params.splits), lane);

  if (SIMDGROUPS > 1) {
    threadgroup float* own = others + simdgroup * STRIDE;
    UNROLL for (uint i = 0; i < Own::COUNT; ++i) {
      if (Own::has(i, lane)) own[Own::coordinate(i, lane)] = whole.sums[i];
    }
    if (lane == 0) {
      own[SIZE + SPLIT_LARGEST] = whole.largest;
      own[SIZE + SPLIT_TOTAL] = whole.total;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (simdgroup == 0) join<AHEAD>(whole, own, 1, 1, SIMDGROUPS, lane);
  }

  // A sink is a score without a value.
  const float sink = params.has_sinks != 0 ? float(given_sink) * LOG2_E : -INFINITY;
  const float largest = max(whole.largest, sink);
  const float fade = exp2(whole.largest - largest);
  const float share = fade * inverse_of_total(fma(whole.total, fade, exp2(sink - largest)));
  UNROLL for (uint i = 0; i < Own::COUNT; ++i) { whole.sums[i] *= share; }
  Rotate::mix(whole.sums, rotation + SIZE * SIZE, room, simdgroup, lane);
  if (simdgroup != 0) return;

  const bool has_no_answer = held != 0 && is_lost(held, params);
  device T* out = y + ((ulong(row / tokens / heads) * tokens + row % tokens) * heads + head) * SIZE;
  UNROLL for (uint i = 0; i < Own::COUNT; ++i) {
    const float value = has_no_answer ? NAN : whole.sums[i] * factors[i];
    if (Own::has(i, lane)) out[Own::coordinate(i, lane)] = static_cast<T>(value);
  }
}
