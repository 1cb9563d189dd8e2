// The runs of a row that one lane multiplies at a time: PARTS stretches of SPAN runs, DISTANCE runs
// apart. A format picks the runs whose codes share bytes, or that share a scale.
#include "index.h"
#include "run.h"

template <uint SPAN, uint PARTS = 1, uint DISTANCE = SPAN>
struct SliceShape {
  enum : uint { RUNS = SPAN * PARTS, INTERLEAVED = DISTANCE / SPAN };

  INLINE static constexpr uint step(uint j) { return j / SPAN * DISTANCE + j % SPAN; }

  INLINE static uint first_run(uint slice) {
    return slice / INTERLEAVED * (DISTANCE * PARTS) + slice % INTERLEAVED * SPAN;
  }

  // The slice's run j, counted from the start of the row.
  INLINE static Index run(uint slice, uint j) {
    return {first_run(slice), step(j)};
  }
};

template <typename Shape, typename T>
INLINE void read_slice(const device T* x, uint slice, thread float* values) {
  UNROLL for (uint j = 0; j < Shape::RUNS; ++j) {
    const device T* first = x + Shape::first_run(slice) * RUN_VALUES;
    widen(read_run<true>(first, Shape::step(j) * RUN_VALUES, 0), values + j * RUN_VALUES);
  }
}
