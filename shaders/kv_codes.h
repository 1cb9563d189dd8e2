// How the packed cache holds a rotated vector of SIZE coordinates: a byte or a nibble for each.
// `Words` are the codes of one run.
#include "run.h"

// The levels of a nibble: sixteen, or sixteen for each coordinate. A lane reads a span of SPAN
// coordinates. A table of up to MOST_FLOATS is staged in threadgroup memory.
template <uint SIZE, bool PER_COORDINATE, uint SPAN = RUN_VALUES, uint MOST_FLOATS = 4096>
struct Centroids {
  enum : uint {
    SPANS = SIZE / SPAN,
    GIVEN_FLOATS = PER_COORDINATE ? 16 * SIZE : 16,
    IS_STAGED = GIVEN_FLOATS <= MOST_FLOATS,
    FLOATS = IS_STAGED ? GIVEN_FLOATS : 1,
  };

  const device float* centroids;
  threadgroup float* staged;

  INLINE static float given(const device float* centroids, uint code, uint coordinate) {
    return centroids[PER_COORDINATE ? code * SIZE + coordinate : code];
  }

  // Neighbouring lanes' entries are neighbours, so they fall in different banks whatever the codes.
  INLINE static uint place(uint code, uint span, uint i) {
    return PER_COORDINATE ? (i * 16 + code) * SPANS + span : code;
  }

  // A barrier must follow.
  template <uint THREADS>
  INLINE static void stage(Centroids table, uint thread_index) {
    for (uint i = thread_index; IS_STAGED && i < FLOATS; i += THREADS) {
      const uint code = PER_COORDINATE ? i / SIZE : i;
      table.staged[place(code, i % SIZE / SPAN, i % SPAN)] = table.centroids[i];
    }
  }

  // `offset` is the code times the size of a float.
  INLINE static float level(Centroids table, uint offset, uint span, uint i) {
    if (!IS_STAGED) return given(table.centroids, offset / 4, span * SPAN + i);
    const threadgroup uchar* first =
        reinterpret_cast<const threadgroup uchar*>(table.staged + place(0, span, i));
    return *reinterpret_cast<const threadgroup float*>(first + offset * place(1, 0, 0));
  }
};

// Counted in bytes, a slot's address is one multiply-add from the lane's own start.
template <typename Codes, uint SIZE>
INLINE typename Codes::Words codes_of_slot(const device uchar* head, uint slot, uint run) {
  const device uchar* start = head + run * Codes::BITS;
  return *reinterpret_cast<const device typename Codes::Words*>(
      start + slot * ulong(SIZE * Codes::BITS / 8));
}

struct ByteCodes {
  enum : uint { BITS = 8 };
  using Words = uint2;

  template <typename Table>
  INLINE static void levels(Words words, Table, uint, thread float* out) {
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
      const uint word = i < 4 ? words.x : words.y;
      out[i] = centred_code(word >> (i % 4 / 2 * 16), 255, i % 2 * 8, 128.0f);
    }
  }

  // Scores take the codes masked in place, one instruction each. The query carries their place
  // values and the lift for `masked_to_float`, and `dot` takes out the lift and the zero point.
  template <typename Table>
  INLINE static void terms(Words words, Table, uint, thread float* out) {
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
      const uint word = i < 4 ? words.x : words.y;
      out[i] = masked_to_float(i % 4 == 3 ? word >> 24 : word & 255u << (i % 4 * 8));
    }
  }
  INLINE static float query_gain(Lift lift, uint i) {
    return lift.gain * (i % 4 == 1 ? 0x1p-8f : i % 4 == 2 ? 0x1p-16f : 1.0f);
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
  using Words = uint;

  // The run starts at coordinate `first` of the span.
  template <typename Table>
  INLINE static void levels(Words word, Table table, uint span, thread float* out, uint first = 0) {
    UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
      // Four codes at once become offsets in bytes, which leaves one instruction for each.
      const uint offsets = (i % 2 == 0 ? word << 2 : word >> 2) & 0x3C3C3C3Cu;
      out[i] = Table::level(table, byte_of(offsets, i / 2), span, first + i);
    }
  }

  template <typename Table>
  INLINE static void terms(Words word, Table table, uint span, thread float* out) {
    levels(word, table, span, out);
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
