// How the packed cache holds a rotated vector of SIZE coordinates: a byte or a nibble for each.
// A lane reads a span of 16 coordinates, and the lanes that share a vector are a team.
#include "run.h"

constant constexpr uint SPAN_VALUES = 16;

// The levels of a nibble: sixteen, or sixteen for each coordinate.
template <uint SIZE, bool PER_COORDINATE>
struct Centroids {
  enum : uint {
    SPANS = SIZE / SPAN_VALUES,
    FLOATS = PER_COORDINATE ? 16 * SIZE : 16,
  };

  INLINE static float given(const device float* centroids, uint code, uint coordinate) {
    return centroids[PER_COORDINATE ? code * SIZE + coordinate : code];
  }

  // A team's entries are neighbours, so they fall in different banks whatever their codes.
  INLINE static uint place(uint code, uint span, uint i) {
    return PER_COORDINATE ? (i * 16 + code) * SPANS + span : code;
  }

  // A barrier must follow.
  template <uint THREADS>
  INLINE static void stage(threadgroup float* table,
                           const device float* centroids,
                           uint thread_index) {
    for (uint i = thread_index; i < FLOATS; i += THREADS) {
      const uint code = PER_COORDINATE ? i / SIZE : i;
      table[place(code, i % SIZE / SPAN_VALUES, i % SPAN_VALUES)] = centroids[i];
    }
  }
};

struct ByteCodes {
  enum : uint { BITS = 8 };
  using Words = uint4;

  template <typename Table>
  INLINE static void levels(Words words, const threadgroup float*, uint, thread float* out) {
    UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) {
      out[i] = centred_code(uint(words[i / 4]) >> (i % 4 / 2 * 16), 255, i % 2 * 8, 128.0f);
    }
  }

  // Scores take the codes masked in place, one instruction each. The query carries their place
  // values and the lift for `masked_to_float`, and `dot` takes out the lift and the zero point.
  template <typename Table>
  INLINE static void terms(Words words, const threadgroup float*, uint, thread float* out) {
    UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) {
      const uint word = words[i / 4];
      out[i] = masked_to_float(i % 4 == 3 ? word >> 24 : word & 255u << (i % 4 * 8));
    }
  }
  INLINE static float query_gain(Lift lift, uint i) {
    return lift.gain / float(1u << (i % 4 % 3 * 8));
  }
  INLINE static float dot(float products, Lift lift, float query_sum) {
    return fma(query_sum, -128.0f, lower(products, lift.unit));
  }

  // `unit` is the coordinate over the largest one, and `standard` over their root mean square.
  template <typename Table>
  INLINE static uint encode(float unit, float, const device float*, uint, thread float& level) {
    const uint code = uint(min(max(fma(unit, 127.0f, 128.5f), 0.0f), 255.0f));
    level = float(code) - 128.0f;
    return code;
  }
};

struct NibbleCodes {
  enum : uint { BITS = 4 };
  using Words = uint2;

  template <typename Table>
  INLINE static void levels(Words words,
                            const threadgroup float* table,
                            uint span,
                            thread float* out) {
    UNROLL for (uint i = 0; i < SPAN_VALUES; ++i) {
      // Four codes at once become offsets in bytes, which leaves one instruction for each.
      const uint word = i < 8 ? words.x : words.y;
      const uint offsets = (i % 2 == 0 ? word << 2 : word >> 2) & 0x3C3C3C3Cu;
      const threadgroup uchar* first =
          reinterpret_cast<const threadgroup uchar*>(table + Table::place(0, span, i));
      const uint offset = byte_of(offsets, i % 8 / 2) * Table::place(1, 0, 0);
      out[i] = *reinterpret_cast<const threadgroup float*>(first + offset);
    }
  }

  template <typename Table>
  INLINE static void terms(Words words,
                           const threadgroup float* table,
                           uint span,
                           thread float* out) {
    levels<Table>(words, table, span, out);
  }
  INLINE static float query_gain(Lift, uint) { return 1.0f; }
  INLINE static float dot(float products, Lift, float) { return products; }

  template <typename Table>
  INLINE static uint encode(
      float, float standard, const device float* centroids, uint coordinate, thread float& level) {
    uint nearest = 0;
    level = Table::given(centroids, 0, coordinate);
    UNROLL for (uint code = 1; code < 16; ++code) {
      const float other = Table::given(centroids, code, coordinate);
      if (fabs(standard - other) < fabs(standard - level)) {
        nearest = code;
        level = other;
      }
    }
    return nearest;
  }
};

// How THREADS threads share vectors. Each keeps AHEAD loads in flight while it works on the last.
template <uint SIZE, uint THREADS>
struct Teams {
  enum : uint {
    SPANS = SIZE / SPAN_VALUES,
    MEMBERS = SPANS <= 4 ? 4
    : SPANS <= 8         ? 8
                         : 16,
    COUNT = THREADS / MEMBERS,
    AHEAD = 4,
    BATCH = COUNT * AHEAD,
  };

  // A member past the last span reads that span again.
  INLINE static uint span(uint thread_index) {
    return min(thread_index % MEMBERS, uint(SPANS) - 1);
  }
  INLINE static uint vector(uint first, uint ahead, uint thread_index) {
    return first + ahead * COUNT + thread_index / MEMBERS;
  }

  // Past `count` vectors the last span is read again, which keeps branches out of the loop.
  template <typename Words>
  INLINE static void fetch(
      thread Words* words, const device uchar* vectors, uint first, uint count, uint thread_index) {
    constexpr uint SPAN_BYTES = sizeof(Words);
    constexpr uint STEP = COUNT * SPANS * SPAN_BYTES;
    const uint own = (vector(first, 0, thread_index) * SPANS + span(thread_index)) * SPAN_BYTES;
    const uint last = (count * SPANS - 1) * SPAN_BYTES;
    UNROLL for (uint a = 0; a < AHEAD; ++a) {
      words[a] = *reinterpret_cast<const device Words*>(vectors + min(own + a * STEP, last));
    }
  }

  // Over the teams of a simdgroup.
  INLINE static float sum(float value) {
    UNROLL for (uint mask = MEMBERS; mask < LANES; mask *= 2) {
      value += simd_shuffle_xor(value, ushort(mask));
    }
    return value;
  }
};
