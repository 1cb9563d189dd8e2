// The two products of attention over a chunk of the cache, for HEADS queries that share each read.
// `weights` holds a number for each position and head, with the heads side by side.
#include "kv_codes.h"
#include "kv_params.h"

template <uint SIZE>
inline Lift lift_of(const device float* query) {
  const float largest = query[SIZE + QUERY_LARGEST];
  return choose_lift<false, 1>(&largest);
}

template <typename Table, uint SIZE, uint HEADS, uint THREADS>
struct CacheChunk {
  using Team = Teams<SIZE, THREADS>;
  static_assert(HEADS <= 4 && (HEADS & (HEADS - 1)) == 0, "a team's members take a head each");

  // Each query's dot product with each key's terms. queries[g] must be that of head
  // g ^ thread_index % HEADS: then a team adds its sums, and shares the heads out, with no selects.
  template <typename Codes>
  static void score(const device uchar* keys,
                    uint count,
                    const device float* rotated,
                    const thread uint* queries,
                    const threadgroup float* table,
                    threadgroup float* weights,
                    uint thread_index) {
    const uint member = thread_index % Team::MEMBERS;
    const uint span = Team::span(thread_index);
    typename Codes::Words next[Team::AHEAD];
    Team::fetch(next, keys, 0, count, thread_index);
    float query[HEADS][SPAN_VALUES];
    UNROLL for (uint g = 0; g < HEADS; ++g) {
      UNROLL for (uint i = 0; i < SPAN_VALUES; i += RUN_VALUES) {
        widen(read_run<true>(rotated + queries[g], span * SPAN_VALUES + i, SIZE), query[g] + i);
      }
      const Lift lift = lift_of<SIZE>(rotated + queries[g]);
      UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) { query[g][i] *= Codes::query_gain(lift, i); }
    }

    for (uint first = 0; first < count; first += Team::BATCH) {
      typename Codes::Words words[Team::AHEAD];
      UNROLL for (uint a = 0; a < Team::AHEAD; ++a) { words[a] = next[a]; }
      Team::fetch(next, keys, first + Team::BATCH, count, thread_index);
      float scores[Team::AHEAD];
      UNROLL for (uint a = 0; a < Team::AHEAD; ++a) {
        float terms[SPAN_VALUES];
        Codes::template terms<Table>(words[a], table, span, terms);
        float dots[HEADS];
        UNROLL for (uint g = 0; g < HEADS; ++g) {
          dots[g] = -0.0f;
          UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) {
            dots[g] = fma(query[g][i], terms[i], dots[g]);
          }
          if (member >= Team::SPANS) dots[g] = 0.0f;
        }
        UNROLL for (uint mask = HEADS / 2; mask != 0; mask /= 2) {
          UNROLL for (uint g = 0; g < mask; ++g) {
            dots[g] += simd_shuffle_xor(dots[g + mask], ushort(mask));
          }
        }
        UNROLL for (uint mask = HEADS; mask < Team::MEMBERS; mask *= 2) {
          dots[0] += simd_shuffle_xor(dots[0], ushort(mask));
        }
        scores[a] = dots[0];
      }
      if (member < HEADS) {
        threadgroup float* own = weights + Team::vector(first, 0, thread_index) * HEADS + member;
        UNROLL for (uint a = 0; a < Team::AHEAD; ++a) { own[a * Team::COUNT * HEADS] = scores[a]; }
      }
    }
  }

  // Sums the values' levels by `weights`, which are zero from `count` to the end of its batch.
  // `next` is the first batch. The weights then give way to each simdgroup's sums, [SIZE, HEADS].
  template <typename Codes>
  static void weigh(const device uchar* values,
                    uint count,
                    thread typename Codes::Words* next,
                    const threadgroup float* table,
                    threadgroup float* weights,
                    uint thread_index) {
    const uint span = Team::span(thread_index);
    float sums[SPAN_VALUES * HEADS];
    UNROLL for (uint i = 0; i < SPAN_VALUES * HEADS; ++i) { sums[i] = 0.0f; }
    for (uint first = 0; first < count; first += Team::BATCH) {
      typename Codes::Words words[Team::AHEAD];
      UNROLL for (uint a = 0; a < Team::AHEAD; ++a) { words[a] = next[a]; }
      Team::fetch(next, values, first + Team::BATCH, count, thread_index);
      UNROLL for (uint a = 0; a < Team::AHEAD; ++a) {
        float levels[SPAN_VALUES];
        Codes::template levels<Table>(words[a], table, span, levels);
        UNROLL for (uint g = 0; g < HEADS; ++g) {
          const float weight = weights[Team::vector(first, a, thread_index) * HEADS + g];
          UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) {
            sums[i * HEADS + g] = fma(weight, levels[i], sums[i * HEADS + g]);
          }
        }
      }
    }

    UNROLL for (uint i = 0; i < SPAN_VALUES * HEADS; ++i) { sums[i] = Team::sum(sums[i]); }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (thread_index % LANES < Team::SPANS) {
      threadgroup float* own = weights + (thread_index / LANES * SIZE + span * SPAN_VALUES) * HEADS;
      UNROLL for (uint i = 0; i < SPAN_VALUES * HEADS; ++i) { own[i] = sums[i]; }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
};
