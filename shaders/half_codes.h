// A decoder for LinearCodes that converts no integer. Read as a half, a masked code is a subnormal:
// that many times 2^-24. An Apple GPU widens a half for nothing, where converting takes four
// cycles. It serves only a GPU that keeps subnormal halves, and it may change the sign of a zero.
#include "codes.h"

constant constexpr uint HALF_UNIT_BITS = 24;

INLINE float power_of_two(uint up, uint down) {
  return as_type<float>((127u + up - down) << 23);
}

template <typename Layout>
struct HalfCodes {
  using Codebook = typename Layout::Codebook;
  using Slice = typename Layout::Slice;
  using Fields = typename Layout::Fields;
  enum : uint { SLICE_VALUES = Slice::RUNS * RUN_VALUES };

  // Where code i lies in its byte, before the run's own shift.
  INLINE static constexpr uint place(uint i) {
    return i * Fields::STRIDE % 8;
  }

  // Code i, times 2^(place + shift - 24). One mask serves both halves of a word.
  INLINE static float code(RunCodes codes, uint i) {
    // Two-bit codes fill only two bytes, so each half is given one of them.
    constexpr bool IS_SPREAD = Fields::STRIDE == 2;
    const uint bit = IS_SPREAD ? i / 4 * 16 : i * Fields::STRIDE;
    const uint first = IS_SPREAD ? codes.words.x | codes.words.x << 8 : codes.words.x;
    const uint word = (bit < 32 ? first : codes.words.y) >> (bit & 8);
    const uint mask = Fields::MASK * 0x10001u << place(i) << whole(codes.shift);
    const half2 pair = as_type<half2>(word & mask);
    return float((bit & 16) == 0 ? pair.x : pair.y);
  }

  INLINE static float value(RunCodes codes, uint i) {
    const float step = codes.scale * power_of_two(HALF_UNIT_BITS, place(i) + whole(codes.shift));
    const float zero = Fields::HAS_OFFSET ? codes.offset : codes.scale * -float(Fields::ZERO);
    return fma(code(codes, i), step, zero);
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

  struct Activations {
    // Each divided by its code's place value in the byte.
    float values[SLICE_VALUES];
    // At the first run of each scale: the sum of its activations, and what the zero point takes
    // away.
    float sums[Slice::RUNS];
    float starts[Slice::RUNS];
  };

  INLINE static constexpr bool starts_scale(uint j) {
    return j == 0 || LinearCodes<Layout>::ends_scale(j - 1);
  }

  template <bool ARE_HALVES>
  INLINE static Activations prepare(PackedRow<true> any_row, const thread float* x, uint slice) {
    Activations out;
    // Adding to a negative zero changes nothing, so the compiler may drop it.
    float sum = -0.0f;
    UNROLL for (uint back = 1; back <= Slice::RUNS; ++back) {
      const uint j = Slice::RUNS - back;
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        sum += x[j * RUN_VALUES + i];
        out.values[j * RUN_VALUES + i] = x[j * RUN_VALUES + i] * power_of_two(0, place(i));
      }
      const uint shift = whole(slice_codes<Layout>(any_row, slice, j).shift);
      const float zero = float(Fields::ZERO) * power_of_two(shift, HALF_UNIT_BITS);
      out.sums[j] = sum;
      out.starts[j] = Fields::ZERO == 0 ? -0.0f : sum * -zero;
      if (starts_scale(j)) sum = -0.0f;
    }
    return out;
  }

  INLINE static float dot(PackedRow<true> row, uint slice, const thread Activations& x) {
    float total = -0.0f;
    // In the unit of the last run's codes.
    float sum = 0.0f;
    uint last_step = 0;
    UNROLL for (uint j = 0; j < Slice::RUNS; ++j) {
      const RunCodes codes = slice_codes<Layout>(row, slice, j);
      if (starts_scale(j) && Fields::HAS_OFFSET) total = fma(x.sums[j], codes.offset, total);
      sum = starts_scale(j) ? x.starts[j] : sum * power_of_two(codes.shift.step, last_step);
      last_step = codes.shift.step;
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        sum = fma(code(codes, i), x.values[j * RUN_VALUES + i], sum);
      }
      if (!LinearCodes<Layout>::ends_scale(j)) continue;
      total = fma(sum * power_of_two(HALF_UNIT_BITS, whole(codes.shift)), codes.scale, total);
    }
    return total;
  }
};

// Formats that look their values up, or hold floats, have no code to convert.
template <typename Format>
struct HalfForm {
  using Decoder = Format;
};

template <typename Layout>
struct HalfForm<LinearCodes<Layout>> {
  using Decoder = HalfCodes<Layout>;
};

template <typename Format>
using ByHalves = typename HalfForm<Format>::Decoder;
