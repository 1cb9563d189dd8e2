// For `bench kv`: decodes rows and only adds them up, BLOCK to a threadgroup. A lane reads a span
// of a row, and the lanes that share a row are a team.
#include "kv_codes.h"
#include "softmax.h"

constant constexpr uint SPAN_VALUES = 2 * RUN_VALUES;

struct ReadParams {
  long rows;
};

struct Nibbles {
  enum : uint { BITS = 4 };
  using Words = uint2;

  template <typename Table>
  INLINE static void levels(Words words, Table table, uint span, thread float* out) {
    NibbleCodes::levels(words.x, table, span, out);
    NibbleCodes::levels(words.y, table, span, out + RUN_VALUES, RUN_VALUES);
  }
};

// What the codes are measured against.
struct Halves {
  enum : uint { BITS = 16 };
  struct Words {
    Run<half> runs[2];
  };

  template <typename Table>
  INLINE static void levels(Words words, Table, uint, thread float* out) {
    widen(words.runs[0], out);
    widen(words.runs[1], out + RUN_VALUES);
  }
};

// How THREADS threads share vectors. Each keeps AHEAD loads in flight while it works on the last.
template <uint SIZE, uint THREADS>
struct Teams {
  enum : uint {
    SPANS = SIZE / SPAN_VALUES,
    MEMBERS = SPANS <= 4 ? 4
    : SPANS <= 8         ? 8
    : SPANS <= 16        ? 16
                         : 32,
    COUNT = THREADS / MEMBERS,
    AHEAD = 4,
    BATCH = COUNT * AHEAD,
  };

  // A member past the last span reads that span again.
  INLINE static uint span(uint thread_index) {
    return min(thread_index % MEMBERS, uint(SPANS) - 1);
  }
  INLINE static uint vector(uint first, uint ahead, uint thread_index) {
    return first + ahead * COUNT + thread_index / MEMBERS;
  }

  // Past `count` vectors the last span is read again, which keeps branches out of the loop.
  template <typename Words>
  INLINE static void fetch(
      thread Words* words, const device uchar* vectors, uint first, uint count, uint thread_index) {
    constexpr uint SPAN_BYTES = sizeof(Words);
    constexpr uint STEP = COUNT * SPANS * SPAN_BYTES;
    const uint own = (vector(first, 0, thread_index) * SPANS + span(thread_index)) * SPAN_BYTES;
    const uint last = (count * SPANS - 1) * SPAN_BYTES;
    UNROLL for (uint a = 0; a < AHEAD; ++a) {
      words[a] = *reinterpret_cast<const device Words*>(vectors + min(own + a * STEP, last));
    }
  }
};

template <typename Codes, uint SIZE, uint SIMDGROUPS, uint BLOCK>
kernel void kv_read(const device uchar* rows [[buffer(0)]],
                    const device float* centroids [[buffer(1)]],
                    device float* y [[buffer(2)]],
                    constant ReadParams& params [[buffer(3)]],
                    uint tile [[threadgroup_position_in_grid]],
                    uint simdgroup [[simdgroup_index_in_threadgroup]],
                    uint lane [[thread_index_in_simdgroup]]) {
  constexpr uint THREADS = SIMDGROUPS * LANES;
  constexpr bool HAS_TABLE = Codes::BITS == 4;
  using Table = Centroids<SIZE, HAS_TABLE, SPAN_VALUES>;
  using Team = Teams<SIZE, THREADS>;
  threadgroup float staged[Table::FLOATS];
  threadgroup float parts[SIMDGROUPS * SIZE];
  const Table table = {centroids, staged};
  const uint thread_index = simdgroup * LANES + lane;
  const uint span = Team::span(thread_index);
  const uint count = min(BLOCK, uint(params.rows) - tile * BLOCK);
  const device uchar* block = rows + ulong(tile) * (BLOCK * SIZE * Codes::BITS / 8);

  typename Codes::Words next[Team::AHEAD];
  Team::fetch(next, block, 0, count, thread_index);
  if (HAS_TABLE) Table::template stage<THREADS>(table, thread_index);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float sums[SPAN_VALUES];
  UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) { sums[i] = 0.0f; }
  for (uint first = 0; first < count; first += Team::BATCH) {
    typename Codes::Words words[Team::AHEAD];
    UNROLL for (uint a = 0; a < Team::AHEAD; ++a) { words[a] = next[a]; }
    Team::fetch(next, block, first + Team::BATCH, count, thread_index);
    UNROLL for (uint a = 0; a < Team::AHEAD; ++a) {
      float levels[SPAN_VALUES];
      Codes::levels(words[a], table, span, levels);
      const float weight = Team::vector(first, a, thread_index) < count ? 1.0f : 0.0f;
      UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) { sums[i] = fma(weight, levels[i], sums[i]); }
    }
  }

  UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) {
    const float sum = sum_across<Team::MEMBERS, LANES>(sums[i]);
    if (lane < Team::SPANS) parts[simdgroup * SIZE + span * SPAN_VALUES + i] = sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint coordinate = thread_index; coordinate < SIZE; coordinate += THREADS) {
    float sum = 0.0f;
    UNROLL for (uint s = 0; s < SIMDGROUPS; ++s) { sum += parts[s * SIZE + coordinate]; }
    y[ulong(tile) * SIZE + coordinate] = sum;
  }
}
