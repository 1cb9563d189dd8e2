// The two products of attention over a chunk of the cache, for HEADS queries that share each read.
// `weights` holds a number for each position and head, with the heads side by side.
#include "kv_codes.h"
#include "kv_params.h"
#include "target/byte_products.h"

// The rotated queries of one token. Past the last head, that head is served again.
template <uint SIZE>
struct Queries {
  const device float* first;
  uint tokens;
  uint last_head;
};

template <uint SIZE>
INLINE const device float* query_of(Queries<SIZE> queries, uint head) {
  return queries.first +
         min(head, queries.last_head) * ulong(queries.tokens) * (SIZE + QUERY_EXTRAS);
}

template <uint SIZE>
INLINE Lift lift_of(const device float* query) {
  const float largest = query[SIZE + QUERY_LARGEST];
  return choose_lift<false, 1>(&largest);
}

template <typename Table, uint SIZE, uint HEADS, uint THREADS>
struct CacheChunk {
  using Team = Teams<SIZE, THREADS>;
  static_assert(HEADS <= 4 && (HEADS & (HEADS - 1)) == 0, "a team's members take a head each");

  // Each query's dot product with each key's terms.
  template <typename Codes>
  INLINE static void score(const device uchar* keys,
                           uint count,
                           Queries<SIZE> queries,
                           const threadgroup float* table,
                           threadgroup float* weights,
                           uint thread_index) {
    if (HAS_BYTE_PRODUCTS && Codes::BITS == 8) {
      const uint lane = thread_index % LANES;
      const device float* query = query_of(queries, lane / 8 % HEADS);
      ByteProducts<SIZE, HEADS, THREADS / LANES>::multiply(
          keys, count, query, query[SIZE + QUERY_LARGEST], weights, thread_index / LANES, lane);
      return;
    }
    const uint member = thread_index % Team::MEMBERS;
    const uint span = Team::span(thread_index);
    typename Codes::Words next[Team::AHEAD];
    Team::fetch(next, keys, 0, count, thread_index);
    // With the heads in this order, a team adds its sums and shares them out with no selects.
    float query[HEADS][SPAN_VALUES];
    UNROLL for (uint g = 0; g < HEADS; ++g) {
      const device float* own = query_of(queries, g ^ (member % HEADS));
      UNROLL for (uint i = 0; i < SPAN_VALUES; i += RUN_VALUES) {
        widen(read_run<true>(own, span * SPAN_VALUES + i, SIZE), query[g] + i);
      }
      const Lift lift = lift_of<SIZE>(own);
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
  INLINE static void weigh(const device uchar* values,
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
