// A mat-vec with an ordinary float weight. A team of SHARERS threads, from one to a whole
// threadgroup, takes ROWS rows for TOKENS tokens. In a round each thread loads RUNS runs of all of
// them before it uses any, so a row that fits one round costs a single trip to memory.
#include "norm.h"
#include "run.h"

struct FloatLinearParams {
  long tokens;
  long rows;
  long width;
  long x_stride;  // in values
  long has_bias;
  long keeps_normed;
  long eps;
  long scale;
};

// COUNT sums over each team.
template <uint SHARERS, uint COUNT>
struct TeamSums {
  enum : uint { SIMDGROUPS = (SHARERS + LANES - 1) / LANES };

  // Every thread of the threadgroup calls this, and then those that need a sum call `total`.
  INLINE static void share(thread float* sums,
                           threadgroup float* shares,
                           uint simdgroup,
                           uint lane) {
    UNROLL for (uint i = 0; i < COUNT; ++i) {
      if (SHARERS >= LANES) {
        sums[i] = simd_sum(sums[i]);
      } else {
        UNROLL for (uint distance = 1; distance < SHARERS; distance *= 2) {
          sums[i] += simd_shuffle_xor(sums[i], ushort(distance));
        }
      }
    }
    if (SIMDGROUPS == 1) return;
    if (lane == 0) {
      UNROLL for (uint i = 0; i < COUNT; ++i) { shares[simdgroup * COUNT + i] = sums[i]; }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  INLINE static float total(const thread float* sums,
                            const threadgroup float* shares,
                            uint team,
                            uint i) {
    if (SIMDGROUPS == 1) return sums[i];
    float sum = 0.0f;
    UNROLL for (uint s = 0; s < SIMDGROUPS; ++s) {
      sum += shares[(team * SIMDGROUPS + s) * COUNT + i];
    }
    return sum;
  }
};

// A thread's runs of one row in a round. Past the row's end it reads the row's start again, which
// keeps branches from between the loads.
template <bool WIDE, uint SHARERS, uint RUNS, typename T>
INLINE void read_round(const device T* row, uint first, uint width, thread Run<T>* runs) {
  UNROLL for (uint run = 0; run < RUNS; ++run) {
    const uint k = first + run * SHARERS * RUN_VALUES;
    runs[run] = read_run<WIDE>(row, k < width ? k : 0, width);
  }
}

template <typename A, typename B>
INLINE float dot_runs(Run<A> a, Run<B> b) {
  float left[RUN_VALUES], right[RUN_VALUES];
  widen(a, left);
  widen(b, right);
  float sum = left[0] * right[0];
  UNROLL for (uint i = 1; i < RUN_VALUES; ++i) { sum = fma(left[i], right[i], sum); }
  return sum;
}

template <uint SHARERS, uint RUNS, typename A, typename B>
INLINE float dot_round(const thread Run<A>* a, const thread Run<B>* b, uint first, uint width) {
  float sum = 0.0f;
  UNROLL for (uint run = 0; run < RUNS; ++run) {
    const float term = dot_runs(a[run], b[run]);
    sum += first + run * SHARERS * RUN_VALUES < width ? term : 0.0f;
  }
  return sum;
}

// Rounded to T as rms_norm.metal rounds it, so that folding the norm in does not change which
// experts a router picks.
template <typename Norm, typename T>
INLINE Run<T> normalise(Run<T> x, Run<T> gain, float scale) {
  float values[RUN_VALUES], gains[RUN_VALUES];
  widen(x, values);
  widen(gain, gains);
  UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
    values[i] = Norm::weighed(values[i] * scale, gains[i]);
  }
  return narrow<T>(values);
}

template <typename Norm,
          typename T,
          typename Weight,
          typename Out,
          bool WIDE,
          uint TOKENS,
          uint ROWS,
          uint RUNS,
          uint SHARERS,
          uint TEAMS>
kernel void float_linear(const device T* x [[buffer(0)]],
                         const device Weight* weight [[buffer(1)]],
                         const device Weight* bias [[buffer(2)]],
                         const device T* norm_weight [[buffer(3)]],
                         device T* normed [[buffer(4)]],
                         device Out* y [[buffer(5)]],
                         constant FloatLinearParams& params [[buffer(6)]],
                         uint tile [[threadgroup_position_in_grid]],
                         uint simdgroup [[simdgroup_index_in_threadgroup]],
                         uint lane [[thread_index_in_simdgroup]]) {
  using Squares = TeamSums<SHARERS, TOKENS>;
  using Products = TeamSums<SHARERS, TOKENS * ROWS>;
  constexpr uint SIMDGROUPS = TEAMS * SHARERS / LANES;
  constexpr uint ROUND_VALUES = RUNS * SHARERS * RUN_VALUES;
  threadgroup float square_shares[SIMDGROUPS * TOKENS];
  threadgroup float product_shares[SIMDGROUPS * TOKENS * ROWS];

  const uint tokens = uint(params.tokens), rows = uint(params.rows), width = uint(params.width);
  const uint team = (simdgroup * LANES + lane) / SHARERS;
  const uint first = (simdgroup * LANES + lane) % SHARERS * RUN_VALUES;
  // Threadgroups that read the same rows are neighbours, so the later ones find them in the cache.
  const uint token_tiles = divide_up(tokens, TOKENS);
  const uint first_token = tile % token_tiles * TOKENS;
  // A team's rows are TEAMS apart, so that neighbouring teams read neighbouring short rows.
  const uint first_row = tile / token_tiles * TEAMS * ROWS + team;

  ulong weight_offsets[ROWS], x_offsets[TOKENS];
  Run<Weight> weights[ROWS][RUNS];
  Run<T> values[TOKENS][RUNS], gains[RUNS];
  float biases[ROWS];
  UNROLL for (uint r = 0; r < ROWS; ++r) {
    weight_offsets[r] = min(first_row + r * TEAMS, rows - 1) * ulong(width);
    read_round<WIDE, SHARERS, RUNS>(weight + weight_offsets[r], first, width, weights[r]);
  }
  UNROLL for (uint t = 0; t < TOKENS; ++t) {
    x_offsets[t] = min(first_token + t, tokens - 1) * ulong(params.x_stride);
    read_round<WIDE, SHARERS, RUNS>(x + x_offsets[t], first, width, values[t]);
  }
  if (Norm::ON) read_round<WIDE, SHARERS, RUNS>(norm_weight, first, width, gains);
  // Without a bias the weight is bound in its place, so this load needs no branch either.
  UNROLL for (uint r = 0; r < ROWS; ++r) {
    const float value =
        float(bias[params.has_bias != 0 ? min(first_row + r * TEAMS, rows - 1) : 0]);
    biases[r] = params.has_bias != 0 ? value : 0.0f;
  }

  float scales[TOKENS];
  if (Norm::ON) {
    float squares[TOKENS];
    UNROLL for (uint t = 0; t < TOKENS; ++t) {
      squares[t] = dot_round<SHARERS, RUNS>(values[t], values[t], first, width);
    }
    for (uint k = first + ROUND_VALUES; k < width; k += SHARERS * RUN_VALUES) {
      UNROLL for (uint t = 0; t < TOKENS; ++t) {
        const Run<T> later = read_run<WIDE>(x + x_offsets[t], k, width);
        squares[t] += dot_runs(later, later);
      }
    }
    Squares::share(squares, square_shares, simdgroup, lane);
    UNROLL for (uint t = 0; t < TOKENS; ++t) {
      const float sum = Squares::total(squares, square_shares, team, t);
      scales[t] = Norm::scale(sum, width, float_param(params.eps));
    }
  }

  float sums[TOKENS * ROWS];
  UNROLL for (uint i = 0; i < TOKENS * ROWS; ++i) { sums[i] = 0.0f; }
  for (uint k = first;;) {
    UNROLL for (uint t = 0; t < TOKENS; ++t) {
      if (Norm::ON) {
        const bool keeps = params.keeps_normed != 0 && first_row == 0 && first_token + t < tokens;
        UNROLL for (uint run = 0; run < RUNS; ++run) {
          values[t][run] = normalise<Norm>(values[t][run], gains[run], scales[t]);
          const uint start = k + run * SHARERS * RUN_VALUES;
          if (keeps && start < width) {
            float kept[RUN_VALUES];
            widen(values[t][run], kept);
            write_run<WIDE>(normed + (first_token + t) * ulong(width), start, width, kept);
          }
        }
      }
      UNROLL for (uint r = 0; r < ROWS; ++r) {
        sums[t * ROWS + r] += dot_round<SHARERS, RUNS>(values[t], weights[r], k, width);
      }
    }
    k += ROUND_VALUES;
    if (k >= width) break;
    UNROLL for (uint r = 0; r < ROWS; ++r) {
      read_round<WIDE, SHARERS, RUNS>(weight + weight_offsets[r], k, width, weights[r]);
    }
    UNROLL for (uint t = 0; t < TOKENS; ++t) {
      read_round<WIDE, SHARERS, RUNS>(x + x_offsets[t], k, width, values[t]);
    }
    if (Norm::ON) read_round<WIDE, SHARERS, RUNS>(norm_weight, k, width, gains);
  }

  Products::share(sums, product_shares, simdgroup, lane);
  if (first != 0) return;
  UNROLL for (uint i = 0; i < TOKENS * ROWS; ++i) {
    const uint token = first_token + i / ROWS, row = first_row + i % ROWS * TEAMS;
    const float sum = fma(Products::total(sums, product_shares, team, i), float_param(params.scale),
                          biases[i % ROWS]);
    if (token < tokens && row < rows) y[token * ulong(rows) + row] = static_cast<Out>(sum);
  }
}
