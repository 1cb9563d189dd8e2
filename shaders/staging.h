// The two operands of a tiled matmul on their way, DEPTH values of K a step, from device memory
// through registers (`fetch`) into threadgroup memory (`store`).
//
// A step starts at a group of the row. Past the end of K, `fetch` reads the last group again, which
// keeps branches out of it, and `store` writes zeros.
#include "tile_shape.h"

template <typename Element, uint DEPTH>
struct StagedRows {
  enum : uint {
    RUN_WORDS = sizeof(Element) / 2,
    // One spare word puts successive rows in different banks.
    ROW_WORDS = DEPTH / RUN_VALUES * RUN_WORDS + 1,
    STRIDE = ROW_WORDS * 16 / sizeof(Element),
  };

  INLINE static void store(
      threadgroup uint4* tile, uint row, uint run, Run<Element> values, bool inside) {
    UNROLL for (uint i = 0; i < RUN_WORDS; ++i) {
      if (DEPTH > GROUP_VALUES && !inside) values.words[i] = uint4(0u, 0u, 0u, 0u);
      tile[row * ROW_WORDS + run * RUN_WORDS + i] = values.words[i];
    }
  }

  INLINE static const threadgroup Element* row_at(const threadgroup uint4* tile, uint row) {
    return reinterpret_cast<const threadgroup Element*>(tile + row * ROW_WORDS);
  }
};

// The part of the matrix that one step decodes.
template <typename Shape, bool TRANSPOSED>
struct WeightPatch {
  using Format = typename Shape::Format;
  using Element = typename Shape::Element;
  enum : uint {
    WIDE = Shape::WIDE,
    THREADS = Shape::THREADS,
    ROWS = TRANSPOSED ? Shape::DEPTH : Shape::ROWS,
    DEPTH = TRANSPOSED ? Shape::ROWS : Shape::DEPTH,
  };
};

// A thread decodes the same two runs of one group, whose scales it reads once, from each of
// PASSES rows. Two threads to a group keep a simdgroup's loads within few cache lines.
template <typename Shape>
struct WeightStage {
  using Element = typename Shape::Element;
  enum : uint {
    ROWS = Shape::ROWS,
    DEPTH = Shape::DEPTH,
    THREADS = Shape::THREADS,
    RUNS = 2,
    GROUP_THREADS = GROUP_RUNS / RUNS,
    ROW_THREADS = DEPTH / GROUP_VALUES * GROUP_THREADS,
    PASSES = ROWS * ROW_THREADS / THREADS,
  };
  static_assert(PASSES * THREADS == ROWS * ROW_THREADS, "the threads share the rows evenly");

  Run<Element> runs[PASSES][RUNS];

  // Eight neighbouring threads store at once. Two groups from each of two rows that are two apart
  // fall in different banks, so where a row has more, the threads are renumbered.
  INLINE static uint place_of(uint thread_index) {
    if (ROW_THREADS <= 4) return thread_index;
    const uint within = thread_index % (2 * ROW_THREADS);
    return thread_index - within + within / 4 % 2 * ROW_THREADS + within / 8 * 4 + within % 4;
  }
  INLINE static uint row_of(uint thread_index, uint pass) {
    const uint row = place_of(thread_index) / ROW_THREADS + pass * (THREADS / ROW_THREADS);
    return (row & ~3u) | (row & 1u) << 1 | (row & 2u) >> 1;
  }
  INLINE static uint group_of(uint thread_index) {
    return place_of(thread_index) % ROW_THREADS / GROUP_THREADS;
  }
  INLINE static uint run_of(uint thread_index, uint j) {
    return thread_index % GROUP_THREADS + j * GROUP_THREADS;
  }

  template <typename Places>
  INLINE static void locate(thread PackedRow<Shape::WIDE>* rows,
                            const thread Places& places,
                            uint thread_index) {
    UNROLL for (uint pass = 0; pass < PASSES; ++pass) {
      rows[pass] = Places::row(places, row_of(thread_index, pass));
    }
  }

  INLINE static WeightStage fetch(const thread PackedRow<Shape::WIDE>* rows,
                                  uint step,
                                  uint thread_index) {
    const uint groups = divide_up(rows[0].width, GROUP_VALUES);
    const uint group = min(step + group_of(thread_index), groups - 1);
    WeightStage stage;
    UNROLL for (uint pass = 0; pass < PASSES; ++pass) {
      UNROLL for (uint j = 0; j < RUNS; ++j) {
        float values[RUN_VALUES];
        Shape::Format::decode(rows[pass], group, run_of(thread_index, j), values);
        stage.runs[pass][j] = narrow<Element>(values);
      }
    }
    return stage;
  }

  INLINE static void store(WeightStage stage,
                           threadgroup uint4* tile,
                           uint groups_left,
                           uint thread_index) {
    const uint group = group_of(thread_index);
    UNROLL for (uint pass = 0; pass < PASSES; ++pass) {
      UNROLL for (uint j = 0; j < RUNS; ++j) {
        StagedRows<Element, DEPTH>::store(tile, row_of(thread_index, pass),
                                          group * GROUP_RUNS + run_of(thread_index, j),
                                          stage.runs[pass][j], group < groups_left);
      }
    }
  }
};

// Neighbouring threads copy neighbouring runs of a token.
template <typename Shape>
struct TokenStage {
  using T = typename Shape::T;
  using Element = typename Shape::Element;
  using Start = const device T*;
  enum : uint {
    TOKENS = Shape::TOKENS,
    DEPTH = Shape::DEPTH,
    THREADS = Shape::THREADS,
    TOKEN_RUNS = DEPTH / RUN_VALUES,
    RUNS = (TOKENS * TOKEN_RUNS + THREADS - 1) / THREADS,
  };

  Run<T> runs[RUNS];

  INLINE static uint token_of(uint thread_index, uint j) {
    return (thread_index + j * THREADS) / TOKEN_RUNS;
  }

  INLINE static bool is_live(uint thread_index, uint j, uint live) {
    // The first test is for the compiler, which does not know the range of a thread's index.
    return (j + 1) * THREADS <= live * TOKEN_RUNS || token_of(thread_index, j) < live;
  }

  template <typename Places>
  INLINE static void locate(thread Start* starts, const thread Places& places, uint thread_index) {
    UNROLL for (uint j = 0; j < RUNS; ++j) {
      starts[j] = Places::token(places, token_of(thread_index, j));
    }
  }

  INLINE static void fetch(thread TokenStage& stage,
                           const thread Start* starts,
                           uint live,
                           uint width,
                           uint step,
                           uint thread_index) {
    const uint run = thread_index % TOKEN_RUNS;
    const uint group = min(step + run / GROUP_RUNS, divide_up(width, GROUP_VALUES) - 1);
    const uint k = group * GROUP_VALUES + run % GROUP_RUNS * RUN_VALUES;
    UNROLL for (uint j = 0; j < RUNS; ++j) {
      if (is_live(thread_index, j, live))
        stage.runs[j] = read_run<Shape::WIDE>(starts[j], k, width);
    }
  }

  INLINE static void store(const thread TokenStage& stage,
                           threadgroup uint4* tile,
                           uint live,
                           uint groups_left,
                           uint thread_index) {
    const uint run = thread_index % TOKEN_RUNS;
    UNROLL for (uint j = 0; j < RUNS; ++j) {
      if (!is_live(thread_index, j, live)) return;
      StagedRows<Element, DEPTH>::store(tile, token_of(thread_index, j), run,
                                        RunCast<Element, T>::of(stage.runs[j]),
                                        run / GROUP_RUNS < groups_left);
    }
  }
};
