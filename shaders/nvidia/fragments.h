// A run of a slice as eight 16-bit floats, which is how the tensor cores take it.
#include "codes.h"

template <typename T>
inline uint fma_pairs(uint a, uint b, uint c) {
  uint sum;
  if (is_same_v<T, half>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  if (is_same_v<T, bfloat>)
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}

// `whole / 2^shift`, twice, for a value that T holds exactly.
template <typename T>
inline uint exact_pair(float whole, uint shift) {
  const uint bits = as_type<uint>(whole / float(1u << shift));
  const uint in_half = (bits >> 16 & 0x8000u) | (((bits & 0x7FFFFFFFu) >> 13) - (112u << 10));
  return (is_same_v<T, half> ? in_half : bits >> 16) * 0x10001u;
}

template <template <typename...> class Codes, typename Layout, typename... Pick>
inline RunCodes codes_of(Codes<Layout, Pick...>, PackedRow<true> row, uint slice, uint j) {
  return slice_codes<Layout>(row, slice, j);
}

template <typename T, typename Format>
struct Fragment {
  static uint4 of(PackedRow<true> row, RunCodes codes) {
    float values[RUN_VALUES];
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
      values[i] = codes.scale * Format::level(row, codes, i);
    }
    return narrow<T>(values).words[0];
  }
};

template <typename T, typename Layout>
struct Fragment<T, LinearCodes<Layout>> {
  using Fields = typename Layout::Fields;
  // The power of two at which a T's last bit is worth one, and its upper byte.
  enum : uint {
    BASE = is_same_v<T, half> ? 1024 : 128,
    BASE_BYTE = is_same_v<T, half> ? 0x64 : 0x43
  };

  static uint4 of(PackedRow<true> row, RunCodes codes) {
    if (Fields::STRIDE != 8 || Fields::MASK >= uint(BASE)) {
      float values[RUN_VALUES];
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        values[i] = LinearCodes<Layout>::value(codes, i);
      }
      return narrow<T>(values).words[0];
    }
    // Two at a time. The scale is raised to the size of the values, lest it be a subnormal half.
    constexpr uint SHIFT = Fields::MASK == 127 ? 5 : Fields::BITS - 1;
    const float scale = codes.scale * float(1u << SHIFT);
    const uint scales = round_pair<T>(scale, scale);
    const uint offsets =
        Fields::HAS_OFFSET ? round_pair<T>(codes.offset, codes.offset) : 0x80008000u;
    uint4 pairs;
    UNROLL for (uint i = 0; i < 4; ++i) {
      const uint bytes =
          (i < 2 ? codes.words.x : codes.words.y) >> whole(codes.shift) & Fields::MASK * EACH_BYTE;
      const uint based = __byte_perm(bytes, BASE_BYTE, i % 2 == 0 ? 0x4140 : 0x4342);
      const uint centred = fma_pairs<T>(based, exact_pair<T>(1.0f, SHIFT),
                                        exact_pair<T>(-float(BASE + Fields::ZERO), SHIFT));
      pairs[i] = fma_pairs<T>(centred, scales, offsets);
    }
    return pairs;
  }
};
