// Mat-vec for one token or a few. Each lane walks its own slices of K through several rows, so
// one load of activations serves them all.
#include "decoder.h"
#include "linear_params.h"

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
    const typename Format::Activations activations = Format::prepare(x + x_offsets[0], slice);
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
// merge in a fixed order.
template <typename Product,
          typename T,
          bool WIDE,
          uint TOKENS,
          uint ROWS,
          uint SIMDGROUPS,
          uint SHARERS>
kernel void qmv(const device T* x [[buffer(0)]],
                const device uchar* weight [[buffer(1)]],
                const device T* bias [[buffer(2)]],
                device T* y [[buffer(3)]],
                constant LinearParams& params [[buffer(4)]],
                uint tile [[threadgroup_position_in_grid]],
                uint simdgroup [[simdgroup_index_in_threadgroup]],
                uint lane [[thread_index_in_simdgroup]]) {
  constexpr uint OUTPUTS = TOKENS * ROWS;
  static_assert(OUTPUTS <= LANES, "each output is written by a lane of its own");
  static_assert(SIMDGROUPS % SHARERS == 0, "sharers are in one threadgroup");
  threadgroup uint codebook[Product::Codebook::WORDS + 1];
  threadgroup float shares[SIMDGROUPS * OUTPUTS];
  stage_codebook<typename Product::Codebook, SIMDGROUPS * LANES>(codebook,
                                                                 simdgroup * LANES + lane);

  const uint token_count = uint(params.tokens);
  const uint row_count = uint(params.rows);
  const uint width = uint(params.width);
  // Tiles that read the same weights are neighbours, so all but the first find them in cache.
  const uint token_tiles = divide_up(token_count, TOKENS);
  const uint first_token = tile % token_tiles * TOKENS;
  const uint first_row = (tile / token_tiles * (SIMDGROUPS / SHARERS) + simdgroup / SHARERS) * ROWS;
  const uint share = simdgroup % SHARERS;

  // Past an edge the last row or token is read again, which keeps branches out of the loop.
  PackedRow<WIDE> rows[ROWS];
  UNROLL for (uint r = 0; r < ROWS; ++r) {
    const ulong offset = ulong(min(first_row + r, row_count - 1)) * ulong(params.weight_stride);
    rows[r] = {weight + offset, width, codebook};
  }
  ulong x_offsets[TOKENS];
  UNROLL for (uint t = 0; t < TOKENS; ++t) {
    x_offsets[t] = ulong(min(first_token + t, token_count - 1)) * ulong(params.x_stride);
  }

  float sums[OUTPUTS];
  UNROLL for (uint i = 0; i < OUTPUTS; ++i) { sums[i] = 0.0f; }
  const uint slices = Product::slices(width);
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

  const uint token = first_token + lane / ROWS;
  const uint row = first_row + lane % ROWS;
  if (share == 0 && lane < OUTPUTS && token < token_count && row < row_count) {
    y[ulong(token) * row_count + row] = static_cast<T>(total + bias_at(bias, row, params));
  }
}
