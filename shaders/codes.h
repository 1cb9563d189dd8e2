// Decoders for block formats, made from a Layout: a struct with
//
//   using Codebook = ...;
//   using Slice = SliceShape<...>;
//   using Fields = CodeFields<...>;       for LinearCodes only
//   template <bool WIDE> static RunCodes read(PackedRow<WIDE> row, Index group, Index run);
//
// `read` says where one run's codes and scale are. The compiler shares the loads of runs that are
// read together, and drops what goes unused.
#include "block.h"
#include "slice.h"

struct RunCodes {
  uint2 words;
  // The bit at which the first code starts. It depends on the run's place alone, not on its bytes.
  Index shift;
  float scale;
  float offset;
};

template <typename Layout>
INLINE RunCodes slice_codes(PackedRow<true> row, uint slice, uint j) {
  const Index run = Layout::Slice::run(slice, j);
  return Layout::read(row, run / GROUP_RUNS, run % GROUP_RUNS);
}

// A run's codes, with those of the quad first.
template <typename Layout, uint CODE_STRIDE, bool WIDE>
INLINE RunCodes quad_codes(PackedRow<WIDE> row, uint quad) {
  RunCodes codes = Layout::read(row, {quad / 2 / GROUP_RUNS, 0}, {quad / 2 % GROUP_RUNS, 0});
  if (quad % 2 == 1) {
    codes.words.x = CODE_STRIDE == 8 ? codes.words.y : codes.words.x >> (4 * CODE_STRIDE % 32);
  }
  return codes;
}

// Unsigned codes of CODE_BITS bits, CODE_STRIDE bits apart. A value is (code - CODE_ZERO) * scale,
// plus the offset if there is one. SCALE_VALUES neighbours share both.
template <uint CODE_BITS,
          uint CODE_ZERO,
          uint SCALE_VALUES,
          bool WITH_OFFSET = false,
          uint CODE_STRIDE = 8>
struct CodeFields {
  enum : uint {
    BITS = CODE_BITS,
    MASK = (1u << CODE_BITS) - 1,
    ZERO = CODE_ZERO,
    STRIDE = CODE_STRIDE,
    SCALE_RUNS = SCALE_VALUES / RUN_VALUES,
    HAS_OFFSET = WITH_OFFSET,
  };

  // The halfword that holds code i, in the low bits, and the code's place in it.
  INLINE static uint halfword(uint2 words, uint i) {
    return (i * CODE_STRIDE < 32 ? words.x : words.y) >> (i * CODE_STRIDE & 16);
  }
  INLINE static constexpr uint position(uint i) { return i * CODE_STRIDE % 16; }
};

template <typename Layout>
struct LinearCodes {
  using Codebook = typename Layout::Codebook;
  using Slice = typename Layout::Slice;
  using Fields = typename Layout::Fields;
  enum : uint { SLICE_VALUES = Slice::RUNS * RUN_VALUES };

  INLINE static float value(RunCodes codes, uint i) {
    const float code = centred_code(Fields::halfword(codes.words, i) >> whole(codes.shift),
                                    Fields::MASK, Fields::position(i), float(Fields::ZERO));
    return Fields::HAS_OFFSET ? fma(code, codes.scale, codes.offset) : code * codes.scale;
  }

  template <bool WIDE>
  INLINE static void decode(PackedRow<WIDE> row, uint group, uint run, thread float* values) {
    const RunCodes codes = Layout::read(row, {group, 0}, {run, 0});
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { values[i] = value(codes, i); }
  }

  template <bool WIDE>
  INLINE static void decode_quad(PackedRow<WIDE> row, uint quad, thread float* values) {
    const RunCodes codes = quad_codes<Layout, Fields::STRIDE>(row, quad);
    UNROLL for (uint i = 0; i < 4; ++i) { values[i] = value(codes, i); }
  }

  // For multiplying by codes that are masked in place and never shifted.
  struct Activations {
    // Each divided by the place value of its code, and lifted for `masked_to_float`.
    float values[SLICE_VALUES];
    // At the last run of each scale, the sum of its activations in the unit of those products. So
    // a zero point or an offset costs one multiply.
    float sums[Slice::RUNS];
    // Takes a sum of products back to the true scale, through `lower`.
    float unit;
  };

  INLINE static constexpr bool ends_scale(uint j) {
    return j + 1 == Slice::RUNS ||
           Slice::step(j) / Fields::SCALE_RUNS != Slice::step(j + 1) / Fields::SCALE_RUNS;
  }

  template <bool ARE_HALVES>
  INLINE static Activations prepare(PackedRow<true> any_row, const thread float* x, uint slice) {
    Activations out;
    const Lift lift = choose_lift<ARE_HALVES, SLICE_VALUES>(x);
    float sum = 0.0f;
    UNROLL for (uint j = 0; j < Slice::RUNS; ++j) {
      const uint shift = whole(slice_codes<Layout>(any_row, slice, j).shift);
      const float gain = lift.gain * as_type<float>((127u - shift) << 23);
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        const uint k = j * RUN_VALUES + i;
        sum += x[k];
        out.values[k] = x[k] * (gain * (1.0f / float(1u << Fields::position(i))));
      }
      out.sums[j] = sum * (lift.gain * masked_to_float(1));
      if (ends_scale(j)) sum = 0.0f;
    }
    out.unit = lift.unit;
    return out;
  }

  INLINE static float dot(PackedRow<true> row, uint slice, const thread Activations& x) {
    // Adding to a negative zero changes nothing, so the compiler may drop it.
    float total = -0.0f;
    float sum = -0.0f;
    UNROLL for (uint j = 0; j < Slice::RUNS; ++j) {
      const RunCodes codes = slice_codes<Layout>(row, slice, j);
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        const uint mask = Fields::MASK << Fields::position(i) << whole(codes.shift);
        const float code = masked_to_float(Fields::halfword(codes.words, i) & mask);
        sum = fma(code, x.values[j * RUN_VALUES + i], sum);
      }
      if (!ends_scale(j)) continue;
      if (Fields::ZERO != 0) sum = fma(-float(Fields::ZERO), x.sums[j], sum);
      total = fma(sum, codes.scale, total);
      if (Fields::HAS_OFFSET) total = fma(x.sums[j], codes.offset, total);
      sum = -0.0f;
    }
    return lower(total, x.unit);
  }
};

// A nibble of each byte picks one of the codebook's sixteen floats. A slice has one scale.
struct ByNibble {
  enum : uint { SCALE_RUNS = GROUP_RUNS };

  template <typename Codebook, bool WIDE>
  INLINE static float level(PackedRow<WIDE> row, RunCodes codes, uint i) {
    const uint nibbles = (i < 4 ? codes.words.x : codes.words.y) >> whole(codes.shift);
    return as_type<float>(Codebook::look_up(row, bit_field(nibbles, 8 * (i % 4), 4)));
  }
};

// A value is a level from the codebook, times the scale.
template <typename Layout, typename Pick = ByNibble>
struct LevelCodes {
  using Codebook = typename Layout::Codebook;
  using Slice = typename Layout::Slice;
  enum : uint { SLICE_VALUES = Slice::RUNS * RUN_VALUES };
  static_assert(Slice::step(Slice::RUNS - 1) < GROUP_RUNS, "a slice lies within one group");

  template <bool WIDE>
  INLINE static float level(PackedRow<WIDE> row, RunCodes codes, uint i) {
    return Pick::template level<Codebook>(row, codes, i);
  }

  template <bool WIDE>
  INLINE static void decode(PackedRow<WIDE> row, uint group, uint run, thread float* values) {
    const RunCodes codes = Layout::read(row, {group, 0}, {run, 0});
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { values[i] = codes.scale * level(row, codes, i); }
  }

  template <bool WIDE>
  INLINE static void decode_quad(PackedRow<WIDE> row, uint quad, thread float* values) {
    const RunCodes codes = quad_codes<Layout, 8>(row, quad);
    UNROLL for (uint i = 0; i < 4; ++i) { values[i] = codes.scale * level(row, codes, i); }
  }

  struct Activations {
    float values[SLICE_VALUES];
  };

  template <bool ARE_HALVES>
  INLINE static Activations prepare(PackedRow<true>, const thread float* x, uint) {
    Activations out;
    UNROLL for (uint k = 0; k < SLICE_VALUES; ++k) { out.values[k] = x[k]; }
    return out;
  }

  INLINE static float dot(PackedRow<true> row, uint slice, const thread Activations& x) {
    float total = -0.0f;
    float sum = -0.0f;
    UNROLL for (uint j = 0; j < Slice::RUNS; ++j) {
      const RunCodes codes = slice_codes<Layout>(row, slice, j);
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        sum = fma(level(row, codes, i), x.values[j * RUN_VALUES + i], sum);
      }
      if (j + 1 < Slice::RUNS && (j + 1) % Pick::SCALE_RUNS != 0) continue;
      total = j < Pick::SCALE_RUNS ? sum * codes.scale : fma(sum, codes.scale, total);
      sum = -0.0f;
    }
    return total;
  }
};
