// portable/one_token.h on NVIDIA's integer dot products, which take codes as whole bytes. A slice's
// activations become integers that keep 21 bits below the largest of them, so one outlier does not
// drown its neighbours.
#include "codes.h"

// Four activations: the upper 16 bits of each, signed, and the lowest eight.
struct SplitQuad {
  uint upper[2];
  uint lower;
};

struct SplitSum {
  int upper;
  int lower;

  void add(SplitQuad x, uint codes) {
    asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(upper) : "r"(x.upper[0]), "r"(codes));
    asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(upper) : "r"(x.upper[1]), "r"(codes));
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(lower) : "r"(x.lower), "r"(codes));
  }

  SplitSum times(int factor) const { return {factor * upper, factor * lower}; }

  // CODES_SIZE bounds the sum of the codes' magnitudes.
  template <uint CODES_SIZE>
  float whole() const {
    if (CODES_SIZE < 512) return float(int(uint(upper) * 256 + uint(lower)));
    return fma(float(upper), 256.0f, float(lower));
  }
};

struct FixedPoint {
  // The power of two at or below the largest activation, or NaN if one is not finite.
  float unit;

  template <uint COUNT>
  static FixedPoint of(const float* x) {
    float largest = 0x1p-126f;
    UNROLL for (uint k = 0; k < COUNT; ++k) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabs(x[k])));
    }
    return {fma(largest, 0.0f, as_type<float>(as_type<uint>(largest) & 0x7F800000u))};
  }

  // A quarter of any activation, added to 1.5 units, changes the mantissa alone.
  uint integer(float x) const {
    const uint middle = as_type<uint>(unit) | 0x400000u;
    return as_type<uint>(fma(x, 0.25f, as_type<float>(middle))) - middle;
  }

  SplitQuad split(float x0, float x1, float x2, float x3) const {
    const uint a = integer(x0), b = integer(x1), c = integer(x2), d = integer(x3);
    return {{__byte_perm(a, b, 0x6521), __byte_perm(c, d, 0x6521)},
            __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410)};
  }

  float restore(float sum) const { return sum * 0x1p-21f * unit; }
};

// The format's own way serves float activations, whose bound is tighter, and codes that are not a
// byte apart.
template <typename Format, uint ACTIVATION_BYTES, uint CODE_STRIDE = 8>
struct OneToken : Format {};

template <typename Layout>
struct OneToken<LinearCodes<Layout>, 2, Layout::Fields::STRIDE> {
  using Format = LinearCodes<Layout>;
  using Slice = typename Layout::Slice;
  using Fields = typename Layout::Fields;
  enum : uint {
    // How many neighbours in a slice have one scale.
    SHARED_RUNS = Format::ends_scale(0) ? 1
    : Format::ends_scale(1)             ? 2
                                        : 4,
    SCALES = Slice::RUNS / SHARED_RUNS,
    SCALE_VALUES = SHARED_RUNS * RUN_VALUES,
    // A code of seven bits has its byte to itself.
    MASK = (Fields::BITS >= 7 ? 255u : Fields::MASK) * EACH_BYTE,
  };

  struct Activations {
    FixedPoint fixed;
    SplitQuad quads[2 * Slice::RUNS];
    // For each scale: what its zero point takes away, and the activations' sum.
    SplitSum zeros[SCALES];
    float sums[SCALES];
  };

  template <bool ARE_HALVES>
  static Activations prepare(PackedRow<true>, const float* x, uint) {
    Activations out;
    out.fixed = FixedPoint::of<Format::SLICE_VALUES>(x);
    UNROLL for (uint s = 0; s < SCALES; ++s) {
      SplitSum sum = {};
      UNROLL for (uint k = s * SCALE_VALUES; k < (s + 1) * SCALE_VALUES; k += 4) {
        out.quads[k / 4] = out.fixed.split(x[k], x[k + 1], x[k + 2], x[k + 3]);
        sum.add(out.quads[k / 4], EACH_BYTE);
      }
      out.zeros[s] = sum.times(-int(Fields::ZERO));
      out.sums[s] = sum.whole<SCALE_VALUES>();
    }
    return out;
  }

  static float dot(PackedRow<true> row, uint slice, const Activations& x) {
    // Adding to a negative zero changes nothing, so the compiler may drop it.
    float total = -0.0f;
    UNROLL for (uint s = 0; s < SCALES; ++s) {
      SplitSum sum = x.zeros[s];
      RunCodes codes;
      UNROLL for (uint j = s * SHARED_RUNS; j < (s + 1) * SHARED_RUNS; ++j) {
        codes = slice_codes<Layout>(row, slice, j);
        sum.add(x.quads[2 * j], codes.words.x >> whole(codes.shift) & MASK);
        sum.add(x.quads[2 * j + 1], codes.words.y >> whole(codes.shift) & MASK);
      }
      total = fma(sum.whole<Fields::MASK * SCALE_VALUES>(), codes.scale, total);
      if (Fields::HAS_OFFSET) total = fma(x.sums[s], codes.offset, total);
    }
    return x.fixed.restore(total);
  }
};

// The levels are whole numbers that fit a byte, so a permute looks up four of them in registers.
// The second half of a slice is the high nibbles of the first half's bytes.
template <typename Layout>
struct OneToken<LevelCodes<Layout>, 2, 8> {
  using Slice = typename Layout::Slice;
  enum : uint { VALUES = Slice::RUNS * RUN_VALUES, ZERO = 128 };

  struct Activations {
    FixedPoint fixed;
    SplitQuad quads[VALUES / 4];
    SplitSum zero;
    uint levels[4];
  };

  template <bool ARE_HALVES>
  static Activations prepare(PackedRow<true>, const float* x, uint) {
    Activations out;
    out.fixed = FixedPoint::of<VALUES>(x);
    const float* high = x + VALUES / 2;
    SplitSum sum = {};
    UNROLL for (uint k = 0; k < VALUES / 2; k += 2) {
      out.quads[k / 2] = out.fixed.split(x[k], high[k], x[k + 1], high[k + 1]);
      sum.add(out.quads[k / 2], EACH_BYTE);
    }
    out.zero = sum.times(-int(ZERO));
    // The unit's sign is zero. Levels that the compiler knew, it would load again for each permute.
    const uint opaque = as_type<uint>(out.fixed.unit) >> 31;
    UNROLL for (uint i = 0; i < 4; ++i) { out.levels[i] = four_levels(4 * i) ^ opaque; }
    return out;
  }

  static uint four_levels(uint first) {
    uint levels = 0;
    UNROLL for (uint i = 0; i < 4; ++i) {
      levels |= uint(as_type<float>(Layout::Codebook::word(first + i)) + float(ZERO)) << 8 * i;
    }
    return levels;
  }

  static uint permute(uint first, uint second, uint nibbles) {
    uint bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(first), "r"(second), "r"(nibbles));
    return bytes;
  }

  static void add_word(SplitSum& sum, uint nibbles, const SplitQuad* quads, const uint* levels) {
    // A permute picks from eight bytes, so a nibble's top bit picks between two permutes.
    const uint within = nibbles & 0x77777777u;
    const uint between = (nibbles >> 1 & 0x44444444u) | 0x32103210u;
    UNROLL for (uint i = 0; i < 2; ++i) {
      const uint low = permute(levels[0], levels[1], within >> 16 * i);
      const uint high = permute(levels[2], levels[3], within >> 16 * i);
      sum.add(quads[i], permute(low, high, between >> 16 * i));
    }
  }

  static float dot(PackedRow<true> row, uint slice, const Activations& x) {
    SplitSum sum = x.zero;
    RunCodes codes;
    UNROLL for (uint j = 0; j < Slice::RUNS / 2; ++j) {
      codes = slice_codes<Layout>(row, slice, j);
      add_word(sum, codes.words.x, x.quads + 4 * j, x.levels);
      add_word(sum, codes.words.y, x.quads + 4 * j + 2, x.levels);
    }
    return x.fixed.restore(sum.whole<ZERO * VALUES>()) * codes.scale;
  }
};
