// A running softmax for HEADS queries. A team of TEAM lanes takes a position, each lane RUNS runs
// of its key and of its value, and the teams of a simdgroup take different positions.
//
// Lane l keeps head h in place h ^ (l % HEADS), for `own_heads_dot`. That leaves it with the score
// of the head in its place 0, its own, and it finds the weights of that head alone.
#include "float_attention_params.h"
#include "run.h"

// A lane's part of a position.
template <typename T, uint RUNS>
struct KeyValue {
  Run<T> key[RUNS];
  Run<T> value[RUNS];
  uint is_seen;
};

template <typename T, uint TEAM, uint RUNS, uint HEADS>
struct TeamSoftmax {
  enum : uint { VALUES = RUNS * RUN_VALUES };

  float queries[HEADS][VALUES];
  float sums[HEADS][VALUES];
  // These are the lane's own head's. The teams share `largest`, and each has its own `total`.
  float scale;
  float largest;
  float total;

  INLINE static float score_of(const thread TeamSoftmax& state, const thread Run<T>* key) {
    float dots[HEADS];
    UNROLL for (uint h = 0; h < HEADS; ++h) { dots[h] = 0.0f; }
    UNROLL for (uint r = 0; r < RUNS; ++r) {
      float values[RUN_VALUES];
      widen(key[r], values);
      UNROLL for (uint h = 0; h < HEADS; ++h) {
        UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
          dots[h] = fma(state.queries[h][r * RUN_VALUES + i], values[i], dots[h]);
        }
      }
    }
    return sum_across<HEADS, TEAM>(own_heads_dot<HEADS>(dots)) * state.scale;
  }

  // What the lanes that own the head in place `h` have found for it.
  INLINE static float of_place(float own, uint h) {
    return h == 0 ? own : simd_shuffle_xor(own, ushort(h));
  }

  // Makes room for a score, which every team must agree on.
  INLINE static void raise(thread TeamSoftmax& state, float score) {
    const float largest = max(state.largest, score);
    const float fade = exp2(state.largest - largest);
    state.largest = largest;
    state.total *= fade;
    UNROLL for (uint h = 0; h < HEADS; ++h) {
      const float factor = of_place(fade, h);
      UNROLL for (uint i = 0; i < VALUES; ++i) { state.sums[h][i] *= factor; }
    }
  }

  INLINE static void mix(thread TeamSoftmax& state,
                         const thread KeyValue<T, RUNS>& position,
                         float score) {
    const float weight = exp2(score - state.largest);
    state.total += weight;
    float weights[HEADS];
    UNROLL for (uint h = 0; h < HEADS; ++h) { weights[h] = of_place(weight, h); }
    UNROLL for (uint r = 0; r < RUNS; ++r) {
      // A weight of zero would not hide a NaN.
      Run<T> run;
      UNROLL for (uint i = 0; i < 2 * sizeof(T); ++i) {
        run.words[i / 4][i % 4] =
            position.is_seen != 0 ? position.value[r].words[i / 4][i % 4] : 0u;
      }
      float values[RUN_VALUES];
      widen(run, values);
      UNROLL for (uint h = 0; h < HEADS; ++h) {
        UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
          thread float& sum = state.sums[h][r * RUN_VALUES + i];
          sum = fma(weights[h], values[i], sum);
        }
      }
    }
  }

  // `least` is a score that is to be added without a value.
  template <uint COUNT>
  INLINE static void attend(thread TeamSoftmax& state,
                            const thread KeyValue<T, RUNS>* positions,
                            float softcap,
                            float least) {
    float scores[COUNT];
    UNROLL for (uint p = 0; p < COUNT; ++p) { scores[p] = score_of(state, positions[p].key); }
    if (softcap != 0.0f) {
      UNROLL for (uint p = 0; p < COUNT; ++p) { scores[p] = soft_capped(scores[p], softcap); }
    }
    float largest = least;
    UNROLL for (uint p = 0; p < COUNT; ++p) {
      if (positions[p].is_seen == 0) scores[p] = -INFINITY;
      largest = max(largest, scores[p]);
    }
    raise(state, max_across<TEAM, LANES>(largest));
    UNROLL for (uint p = 0; p < COUNT; ++p) { mix(state, positions[p], scores[p]); }
  }

  // Leaves the whole simdgroup's sums and totals with every team.
  INLINE static void join_teams(thread TeamSoftmax& state) {
    UNROLL for (uint distance = TEAM; distance < LANES; distance *= 2) {
      state.total += simd_shuffle_xor(state.total, ushort(distance));
      UNROLL for (uint h = 0; h < HEADS; ++h) {
        UNROLL for (uint i = 0; i < VALUES; ++i) {
          state.sums[h][i] += simd_shuffle_xor(state.sums[h][i], ushort(distance));
        }
      }
    }
  }
};
