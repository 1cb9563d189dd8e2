// A running softmax straight from the codes, for HEADS queries that share each read. In a round, a
// team of TEAM lanes takes DEPTH positions, each lane RUNS runs of their keys and of their values.
//
// A lane ends a round's products with the score of one head at one position, its own, and finds
// that weight alone. The team then shares its weights through threadgroup memory.
#include "kv_codes.h"
#include "kv_params.h"

template <typename KeyCodes,
          typename ValueCodes,
          typename Table,
          uint SIZE,
          uint TEAM,
          uint HEADS,
          uint DEPTH>
struct PackedSoftmax {
  enum : uint {
    RUNS = (SIZE / RUN_VALUES + TEAM - 1) / TEAM,
    VALUES = RUNS * RUN_VALUES,
    SCORES = HEADS * DEPTH,
  };
  static_assert(SCORES <= TEAM, "each score has a lane");

  struct Keys {
    typename KeyCodes::Words words[DEPTH][RUNS];
    float scale;
  };
  struct Values {
    typename ValueCodes::Words words[DEPTH][RUNS];
    float scale;
  };

  // Head h's query is in place h ^ (lane % HEADS), for `own_heads_dot`, and its sums in place h.
  float queries[HEADS][VALUES];
  float sums[HEADS][VALUES];
  // These are the lane's own head's. The simdgroup shares `largest`, and a lane has its own
  // `total`.
  float mean_score;
  float query_sum;
  Lift lift;
  float largest;
  float total;

  // A lane beyond the head reads its last run again, and has zeros for a query.
  INLINE static uint run_of(uint r, uint lane) {
    return min(r * TEAM + lane % TEAM, SIZE / RUN_VALUES - 1);
  }

  // Among the simdgroup's positions of a round.
  INLINE static uint own_position(uint lane) {
    return lane / TEAM * DEPTH + lane / HEADS % DEPTH;
  }

  INLINE static void load(thread Keys& keys,
                          thread Values& values,
                          PackedHead head,
                          Share share,
                          uint first,
                          uint lane,
                          constant AttentionParams& params) {
    UNROLL for (uint p = 0; p < DEPTH; ++p) {
      const uint slot = slot_in(share, first + lane / TEAM * DEPTH + p, params);
      UNROLL for (uint r = 0; r < RUNS; ++r) {
        keys.words[p][r] = codes_of_slot<KeyCodes, SIZE>(head.keys, slot, run_of(r, lane));
        values.words[p][r] = codes_of_slot<ValueCodes, SIZE>(head.values, slot, run_of(r, lane));
      }
    }
    const device float* scales =
        head.scales + 2 * ulong(slot_in(share, first + own_position(lane), params));
    keys.scale = scales[0];
    values.scale = scales[1];
  }

  INLINE static float score_of(const thread PackedSoftmax& state,
                               const thread Keys& keys,
                               Table table,
                               uint lane) {
    float products[DEPTH];
    UNROLL for (uint p = 0; p < DEPTH; ++p) {
      float dots[HEADS];
      UNROLL for (uint h = 0; h < HEADS; ++h) { dots[h] = -0.0f; }
      UNROLL for (uint r = 0; r < RUNS; ++r) {
        float terms[RUN_VALUES];
        KeyCodes::terms(keys.words[p][r], table, run_of(r, lane), terms);
        UNROLL for (uint h = 0; h < HEADS; ++h) {
          UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
            dots[h] = fma(state.queries[h][r * RUN_VALUES + i], terms[i], dots[h]);
          }
        }
      }
      products[p] = own_heads_dot<HEADS>(dots);
    }
    // In each exchange, a lane keeps the half of the positions that holds its own.
    UNROLL for (uint kept = DEPTH / 2; kept > 0; kept /= 2) {
      const bool is_high = (lane & kept * HEADS) != 0;
      UNROLL for (uint p = 0; p < DEPTH / 2; ++p) {
        if (p >= kept) continue;
        const float low = products[p];
        const float high = products[p + kept];
        products[p] =
            (is_high ? high : low) + simd_shuffle_xor(is_high ? low : high, ushort(kept * HEADS));
      }
    }
    const float product = sum_across<SCORES, TEAM>(products[0]);
    return fma(KeyCodes::dot(product, state.lift, state.query_sum), keys.scale, state.mean_score);
  }

  // `board` has a float for each member of the team.
  INLINE static void post(float own, threadgroup uint4* board, uint lane) {
    simdgroup_barrier(mem_flags::mem_threadgroup);
    reinterpret_cast<threadgroup float*>(board)[lane % TEAM] = own;
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }

  INLINE static float posted(const threadgroup uint4* board, uint member) {
    const uint4 four = board[member / 4];
    return as_type<float>(uint(four[member % 4]));
  }

  INLINE static void raise(thread PackedSoftmax& state,
                           float score,
                           threadgroup uint4* board,
                           uint lane) {
    const float largest = max(state.largest, max_across<HEADS, LANES>(score) + HEADROOM);
    const float fade = exp2(state.largest - largest);
    state.largest = largest;
    state.total *= fade;
    post(fade, board, lane);
    UNROLL for (uint h = 0; h < HEADS; ++h) {
      const float factor = posted(board, h);
      UNROLL for (uint i = 0; i < VALUES; ++i) { state.sums[h][i] *= factor; }
    }
  }

  // A position that is not seen has a score of minus infinity.
  INLINE static void mix(thread PackedSoftmax& state,
                         const thread Values& values,
                         float score,
                         Table table,
                         threadgroup uint4* board,
                         uint lane) {
    if (simd_max(uint(score > state.largest)) != 0) raise(state, score, board, lane);
    const float weight = exp2(score - state.largest);
    state.total += weight;
    // A weight of zero would not hide a scale of NaN.
    post(score == -INFINITY ? 0.0f : weight * values.scale, board, lane);
    UNROLL for (uint p = 0; p < DEPTH; ++p) {
      UNROLL for (uint r = 0; r < RUNS; ++r) {
        float levels[RUN_VALUES];
        ValueCodes::levels(values.words[p][r], table, run_of(r, lane), levels);
        UNROLL for (uint h = 0; h < HEADS; ++h) {
          const float factor = posted(board, p * HEADS + h);
          UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
            thread float& sum = state.sums[h][r * RUN_VALUES + i];
            sum = fma(factor, levels[i], sum);
          }
        }
      }
    }
  }

  // Leaves the whole simdgroup's sums and totals with every team.
  INLINE static void join_teams(thread PackedSoftmax& state) {
    state.total = sum_across<TEAM, LANES>(sum_across<HEADS, SCORES>(state.total));
    UNROLL for (uint h = 0; h < HEADS; ++h) {
      UNROLL for (uint i = 0; i < VALUES; ++i) {
        state.sums[h][i] = sum_across<TEAM, LANES>(state.sums[h][i]);
      }
    }
  }
};
