// The body of every mat-vec. Each lane walks its own slices of K through several rows, so one load
// of activations serves them all.
#include "decoder.h"
#include "half_codes.h"
#include "norm.h"
#include "slice.h"
#include "target/one_token.h"

// What a simdgroup multiplies. Past an edge the last row or token is read again, which keeps
// branches out of the loop.
template <typename T, bool WIDE, uint TOKEN_COUNT, uint ROW_COUNT>
struct Operands {
  enum : uint { TOKENS = TOKEN_COUNT, ROWS = ROW_COUNT, OUTPUTS = TOKEN_COUNT * ROW_COUNT };
  static_assert(OUTPUTS <= LANES, "each output is written by a lane of its own");

  PackedRow<WIDE> rows[ROWS];
  const device T* tokens[TOKENS];
  const device T* norm_weight;

  INLINE static void set_rows(
      thread Operands& in, PackedRow<WIDE> row_zero, long stride, uint first, uint count) {
    UNROLL for (uint r = 0; r < ROWS; ++r) {
      in.rows[r] = row_zero;
      in.rows[r].bytes += ulong(min(first + r, count - 1)) * ulong(stride);
    }
  }

  INLINE static void set_tokens(
      thread Operands& in, const device T* x, long stride, uint first, uint count) {
    UNROLL for (uint t = 0; t < TOKENS; ++t) {
      in.tokens[t] = x + ulong(min(first + t, count - 1)) * ulong(stride);
    }
  }
};

// Each token by itself, through a `prepare` and a `dot`. Several share the loads of the codes.
template <typename Format>
struct CodeProduct {
  using Codebook = typename Format::Codebook;

  INLINE static uint slices(uint width) { return width / Format::SLICE_VALUES; }

  template <typename Norm, typename T, uint TOKENS, uint ROWS>
  INLINE static typename OneToken<Format, sizeof(T)>::Activations prepare(
      const thread Operands<T, true, TOKENS, ROWS>& in,
      uint token,
      uint slice,
      thread float& squares) {
    float values[Format::SLICE_VALUES];
    read_slice<typename Format::Slice>(in.tokens[token], slice, values);
    if (Norm::ON) {
      float weights[Format::SLICE_VALUES];
      read_slice<typename Format::Slice>(in.norm_weight, slice, weights);
      Norm::template weigh<Format::SLICE_VALUES>(values, weights, squares);
    }
    constexpr bool ARE_HALVES = is_same_v<T, half> && !Norm::ON;
    return OneToken<Format, sizeof(T)>::template prepare<ARE_HALVES>(in.rows[0], values, slice);
  }

  template <typename Norm, typename T, uint TOKENS, uint ROWS>
  INLINE static void add(const thread Operands<T, true, TOKENS, ROWS>& in,
                         uint slice,
                         uint,
                         thread float* sums,
                         thread float* squares) {
    using Own = OneToken<Format, sizeof(T)>;
    UNROLL for (uint t = 0; t < TOKENS; ++t) {
      const typename Own::Activations activations = prepare<Norm>(in, t, slice, squares[t]);
      UNROLL for (uint r = 0; r < ROWS; ++r) {
        sums[t * ROWS + r] += Own::dot(in.rows[r], slice, activations);
      }
    }
  }
};

// The same sums, from tokens that prepare_slices.metal has turned into records. The words of LANES
// neighbouring records are interleaved, so that the lanes' loads are adjacent.
template <typename Format>
struct PreparedProduct {
  using Plain = CodeProduct<Format>;
  using Codebook = typename Format::Codebook;

  INLINE static uint slices(uint width) { return Plain::slices(width); }

  template <typename T>
  union Record {
    struct Slice {
      typename OneToken<Format, sizeof(T)>::Activations activations;
      // Of this slice and the lane's earlier ones.
      float squares;
    };
    enum : uint { QUADS = (sizeof(Slice) + 15) / 16 };
    static_assert(QUADS * 16 <= 8 * Format::SLICE_VALUES && Format::SLICE_VALUES <= 128,
                  "the plan allocates no more");

    uint words[4 * QUADS];
    Slice slice;

    INLINE static uint place(uint slice) { return slice / LANES * QUADS * LANES + slice % LANES; }
  };

  template <typename T>
  INLINE static void store(const thread Record<T>& record, device T* token, uint slice) {
    device uint4* quads = reinterpret_cast<device uint4*>(token) + Record<T>::place(slice);
    UNROLL for (uint q = 0; q < Record<T>::QUADS; ++q) {
      uint4 quad;
      UNROLL for (uint i = 0; i < 4; ++i) { quad[i] = record.words[4 * q + i]; }
      quads[q * LANES] = quad;
    }
  }

  template <typename Norm, typename T, uint TOKENS, uint ROWS>
  INLINE static void add(const thread Operands<T, true, TOKENS, ROWS>& in,
                         uint slice,
                         uint,
                         thread float* sums,
                         thread float* squares) {
    using Own = OneToken<Format, sizeof(T)>;
    UNROLL for (uint t = 0; t < TOKENS; ++t) {
      const device uint4* quads =
          reinterpret_cast<const device uint4*>(in.tokens[t]) + Record<T>::place(slice);
      Record<T> record;
      UNROLL for (uint q = 0; q < Record<T>::QUADS; ++q) {
        const uint4 quad = quads[q * LANES];
        UNROLL for (uint i = 0; i < 4; ++i) { record.words[4 * q + i] = quad[i]; }
      }
      squares[t] = record.slice.squares;
      UNROLL for (uint r = 0; r < ROWS; ++r) {
        sums[t * ROWS + r] += Own::dot(in.rows[r], slice, record.slice.activations);
      }
    }
  }
};

// Any format: each weight is decoded once and serves every token. A slice is RUNS runs of one
// group, interleaved with the neighbouring lanes' so that their loads are adjacent.
template <typename Format, uint RUNS>
struct DecodedProduct {
  using Codebook = typename Format::Codebook;
  enum : uint { GROUP_SLICES = GROUP_RUNS / RUNS };

  INLINE static uint slices(uint width) { return divide_up(width, GROUP_VALUES) * GROUP_SLICES; }

  template <typename Norm, typename T, bool WIDE, uint TOKENS, uint ROWS>
  INLINE static void add(const thread Operands<T, WIDE, TOKENS, ROWS>& in,
                         uint slice,
                         uint lane,
                         thread float* sums,
                         thread float* squares) {
    const uint group = slice / GROUP_SLICES;
    const uint width = in.rows[0].width;
    UNROLL for (uint j = 0; j < RUNS; ++j) {
      // The same as the slice's place, but the compiler sees that it never changes.
      const uint run = lane % GROUP_SLICES + j * GROUP_SLICES;
      const uint k = group * GROUP_VALUES + run * RUN_VALUES;
      float weights[ROWS][RUN_VALUES];
      UNROLL for (uint r = 0; r < ROWS; ++r) { Format::decode(in.rows[r], group, run, weights[r]); }
      float norm_weights[RUN_VALUES];
      if (Norm::ON) widen(read_run<WIDE>(in.norm_weight, k, width), norm_weights);
      UNROLL for (uint t = 0; t < TOKENS; ++t) {
        float activations[RUN_VALUES];
        widen(read_run<WIDE>(in.tokens[t], k, width), activations);
        if (Norm::ON) Norm::template weigh<RUN_VALUES>(activations, norm_weights, squares[t]);
        UNROLL for (uint r = 0; r < ROWS; ++r) {
          UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
            sums[t * ROWS + r] = fma(weights[r][i], activations[i], sums[t * ROWS + r]);
          }
        }
      }
    }
  }
};

// An output's sum and, for a norm, the sum of its token's squares.
struct OutputSum {
  float product;
  float squares;
};

// Sums one of SHARERS shares of K. Lane t * ROWS + r gets the sum for token t and row r.
template <typename Product, typename Norm, uint SHARERS, typename In>
INLINE OutputSum sum_share(const thread In& in, uint share, uint lane) {
  float sums[In::OUTPUTS];
  float squares[In::TOKENS];
  UNROLL for (uint i = 0; i < In::OUTPUTS; ++i) { sums[i] = 0.0f; }
  UNROLL for (uint t = 0; t < In::TOKENS; ++t) { squares[t] = 0.0f; }
  const uint slices = Product::slices(in.rows[0].width);
  for (uint slice = share * LANES + lane; slice < slices; slice += SHARERS * LANES) {
    Product::template add<Norm>(in, slice, lane, sums, squares);
  }

  OutputSum own = {0.0f, 0.0f};
  UNROLL for (uint i = 0; i < In::OUTPUTS; ++i) {
    const float sum = simd_sum(sums[i]);
    if (lane == i) own.product = sum;
  }
  UNROLL for (uint t = 0; t < In::TOKENS; ++t) {
    if (!Norm::ON) continue;
    const float sum = simd_sum(squares[t]);
    if (lane / In::ROWS == t) own.squares = sum;
  }
  return own;
}

// How simdgroups hand their sums to one of them: FLOATS of threadgroup memory for each.
template <typename Norm, uint OUTPUTS>
struct Shares {
  enum : uint { FLOATS = Norm::ON ? 2 * OUTPUTS : OUTPUTS };

  // Every thread of the threadgroup must call this.
  INLINE static void publish(OutputSum own, threadgroup float* shares, uint simdgroup, uint lane) {
    if (lane < OUTPUTS) {
      shares[simdgroup * FLOATS + lane] = own.product;
      if (Norm::ON) shares[simdgroup * FLOATS + OUTPUTS + lane] = own.squares;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // Adds those of COUNT simdgroups, in a fixed order.
  template <uint COUNT>
  INLINE static OutputSum add(OutputSum sum,
                              const threadgroup float* shares,
                              uint first,
                              uint lane) {
    UNROLL for (uint s = 0; s != COUNT; ++s) {
      sum.product += shares[(first + s) * FLOATS + lane];
      if (Norm::ON) sum.squares += shares[(first + s) * FLOATS + OUTPUTS + lane];
    }
    return sum;
  }
};

// SHARERS neighbouring simdgroups split K between them, and the first gets the whole sums.
template <typename Product, typename Norm, uint SHARERS, typename In>
INLINE OutputSum multiply_rows(const thread In& in,
                               threadgroup float* shares,
                               uint simdgroup,
                               uint lane) {
  using Merge = Shares<Norm, In::OUTPUTS>;
  const OutputSum own = sum_share<Product, Norm, SHARERS>(in, simdgroup % SHARERS, lane);
  if (SHARERS == 1) return own;
  Merge::publish(own, shares, simdgroup, lane);
  if (simdgroup % SHARERS != 0 || lane >= In::OUTPUTS) return own;
  return Merge::template add<SHARERS - 1>(own, shares, simdgroup + 1, lane);
}
