// The body of every mat-vec. Each lane walks its own slices of K through several rows, so one load
// of activations serves them all.
#include "decoder.h"

// One token, through the format's own `prepare` and `dot`.
template <typename Format>
struct CodeProduct {
  using Codebook = typename Format::Codebook;

  static uint slices(uint width) { return width / Format::SLICE_VALUES; }

  template <uint TOKENS, uint ROWS, typename T>
  static void add(const thread PackedRow<true>* rows,
                  const device T* x,
                  const thread ulong* x_offsets,
                  uint slice,
                  thread float* sums) {
    static_assert(TOKENS == 1, "a few tokens are cheaper through DecodedProduct");
    const typename Format::Activations activations =
        Format::prepare(rows[0], x + x_offsets[0], slice);
    UNROLL for (uint r = 0; r < ROWS; ++r) { sums[r] += Format::dot(rows[r], slice, activations); }
  }
};

// Any format: each weight is decoded once and serves every token. A slice is RUNS runs of one
// group, interleaved with the neighbouring lanes' so that their loads are adjacent.
template <typename Format, uint RUNS>
struct DecodedProduct {
  using Codebook = typename Format::Codebook;
  enum : uint { GROUP_SLICES = GROUP_RUNS / RUNS };

  static uint slices(uint width) { return divide_up(width, GROUP_VALUES) * GROUP_SLICES; }

  template <uint TOKENS, uint ROWS, typename T, bool WIDE>
  static void add(const thread PackedRow<WIDE>* rows,
                  const device T* x,
                  const thread ulong* x_offsets,
                  uint slice,
                  thread float* sums) {
    const uint group = slice / GROUP_SLICES;
    UNROLL for (uint j = 0; j < RUNS; ++j) {
      const uint run = slice % GROUP_SLICES + j * GROUP_SLICES;
      const uint k = group * GROUP_VALUES + run * RUN_VALUES;
      float weights[ROWS][RUN_VALUES];
      UNROLL for (uint r = 0; r < ROWS; ++r) { Format::decode(rows[r], group, run, weights[r]); }
      UNROLL for (uint t = 0; t < TOKENS; ++t) {
        float activations[RUN_VALUES];
        widen(read_run<WIDE>(x + x_offsets[t], k, rows[0].width), activations);
        UNROLL for (uint r = 0; r < ROWS; ++r) {
          UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
            sums[t * ROWS + r] = fma(weights[r][i], activations[i], sums[t * ROWS + r]);
          }
        }
      }
    }
  }
};

// A simdgroup sums TOKENS x ROWS outputs. SHARERS neighbouring simdgroups split K between them and
// merge in a fixed order through `shares`, which has room for every simdgroup's outputs. In the
// first of them, lane t * ROWS + r gets the sum for token t and row r.
template <typename Product, uint TOKENS, uint ROWS, uint SHARERS, typename T, bool WIDE>
inline float multiply_rows(const thread PackedRow<WIDE>* rows,
                           const device T* x,
                           const thread ulong* x_offsets,
                           threadgroup float* shares,
                           uint simdgroup,
                           uint lane) {
  constexpr uint OUTPUTS = TOKENS * ROWS;
  static_assert(OUTPUTS <= LANES, "each output is written by a lane of its own");
  const uint share = simdgroup % SHARERS;
  float sums[OUTPUTS];
  UNROLL for (uint i = 0; i < OUTPUTS; ++i) { sums[i] = 0.0f; }
  const uint slices = Product::slices(rows[0].width);
  for (uint slice = share * LANES + lane; slice < slices; slice += SHARERS * LANES) {
    Product::template add<TOKENS, ROWS>(rows, x, x_offsets, slice, sums);
  }

  float total = 0.0f;
  UNROLL for (uint i = 0; i < OUTPUTS; ++i) {
    const float sum = simd_sum(sums[i]);
    if (lane == i) total = sum;
  }
  if (SHARERS > 1) {
    if (lane < OUTPUTS) shares[simdgroup * OUTPUTS + lane] = total;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (share == 0 && lane < OUTPUTS) {
      UNROLL for (uint s = 1; s < SHARERS; ++s) {
        total += shares[(simdgroup + s) * OUTPUTS + lane];
      }
    }
  }
  return total;
}
