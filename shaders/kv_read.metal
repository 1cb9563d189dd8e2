// For `bench kv`: reads rows as attention does, and only adds them up, BLOCK to a threadgroup.
#include "kv_codes.h"

struct ReadParams {
  long rows;
};

// What the codes are measured against.
struct Halves {
  enum : uint { BITS = 16 };
  struct Words {
    Run<half> runs[2];
  };

  template <typename Table>
  INLINE static void levels(Words words, const threadgroup float*, uint, thread float* out) {
    widen(words.runs[0], out);
    widen(words.runs[1], out + RUN_VALUES);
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
  using Table = Centroids<SIZE, HAS_TABLE>;
  using Team = Teams<SIZE, THREADS>;
  threadgroup float table[Table::FLOATS];
  threadgroup float parts[SIMDGROUPS * SIZE];
  const uint thread_index = simdgroup * LANES + lane;
  const uint span = Team::span(thread_index);
  const uint count = min(BLOCK, uint(params.rows) - tile * BLOCK);
  const device uchar* block = rows + ulong(tile) * (BLOCK * SIZE * Codes::BITS / 8);

  typename Codes::Words next[Team::AHEAD];
  Team::fetch(next, block, 0, count, thread_index);
  if (HAS_TABLE) Table::template stage<THREADS>(table, centroids, thread_index);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float sums[SPAN_VALUES];
  UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) { sums[i] = 0.0f; }
  for (uint first = 0; first < count; first += Team::BATCH) {
    typename Codes::Words words[Team::AHEAD];
    UNROLL for (uint a = 0; a < Team::AHEAD; ++a) { words[a] = next[a]; }
    Team::fetch(next, block, first + Team::BATCH, count, thread_index);
    UNROLL for (uint a = 0; a < Team::AHEAD; ++a) {
      float levels[SPAN_VALUES];
      Codes::template levels<Table>(words[a], table, span, levels);
      const float weight = Team::vector(first, a, thread_index) < count ? 1.0f : 0.0f;
      UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) { sums[i] = fma(weight, levels[i], sums[i]); }
    }
  }

  UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) {
    const float sum = Team::sum(sums[i]);
    if (lane < Team::SPANS) parts[simdgroup * SIZE + span * SPAN_VALUES + i] = sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint coordinate = thread_index; coordinate < SIZE; coordinate += THREADS) {
    float sum = 0.0f;
    UNROLL for (uint s = 0; s < SIMDGROUPS; ++s) { sum += parts[s * SIZE + coordinate]; }
    y[ulong(tile) * SIZE + coordinate] = sum;
  }
}
