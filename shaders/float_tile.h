// The steps of attention for a tile of ROWS queries, over a block of BLOCK positions of a float
// cache.
//
// The keys and then the values pass through threadgroup memory as Element, a panel of PANEL columns
// at a time. SHARERS simdgroups have the same SIMD_ROWS queries. They divide the block's positions
// for the scores, and a panel's columns for the result.
//
// With AHEAD, while one panel is multiplied the next is on its way into registers.
#include "float_attention_params.h"
#include "query_tile.h"
#include "run.h"
#include "share.h"

// The depth of a product's steps that cover `count`, but at most MOST. Where that is known in
// advance, a compiler unrolls the steps whatever it is told.
template <uint STEP, uint MOST>
INLINE uint whole_steps(uint count) {
  return STEP == MOST ? MOST : divide_up(min(count, MOST), STEP) * STEP;
}

// One head of the cache, and the positions that a threadgroup reads.
template <typename T>
struct CacheShare {
  const device T* keys;
  const device T* values;
  Share share;
};

// A query's running softmax, which a team of lanes keeps. Each has its own `total`.
struct QuerySoftmax {
  uint oldest;
  uint seen;
  float largest;
  float total;
};

template <typename T,
          typename Element,
          uint KEY_PANELS,
          uint VALUE_PANELS,
          uint ROWS,
          uint SIMD_ROWS,
          uint SHARERS,
          uint BLOCK,
          uint PANEL,
          uint STEP,
          bool AHEAD>
struct FloatTile {
  enum : uint {
    THREADS = ROWS / SIMD_ROWS * SHARERS * LANES,
    SIMD_POSITIONS = BLOCK / SHARERS,
    SIMD_COLUMNS = PANEL / SHARERS,
    PANEL_RUNS = PANEL / RUN_VALUES,
    // A thread's runs of a panel, and how many positions apart they are.
    LOADS = BLOCK * PANEL_RUNS / THREADS,
    LOAD_STEP = THREADS / PANEL_RUNS,
    // A key and a value of one panel each have their own registers, and so load a whole block
    // ahead.
    IS_PAIRED = AHEAD && KEY_PANELS == 1 && VALUE_PANELS == 1,
    HELD_RUNS = IS_PAIRED ? 2 * LOADS : LOADS,
    // The lanes that share a query's scores, the queries of a simdgroup, and each lane's scores.
    TEAM = THREADS / ROWS < BLOCK / RUN_VALUES ? THREADS / ROWS : BLOCK / RUN_VALUES,
    TEAMS = LANES / TEAM,
    LANE_SCORES = BLOCK / TEAM,
    RUN_WORDS = sizeof(Element) / 2,
    WORD_VALUES = RUN_VALUES / RUN_WORDS,
    // Words in a row. A spare one puts successive rows in different banks.
    QUERY_PITCH = KEY_PANELS * PANEL_RUNS * RUN_WORDS + 1,
    PANEL_PITCH = PANEL_RUNS * RUN_WORDS + 1,
    SCORE_PITCH = BLOCK / 4 + 1,
    STRIP_PITCH = SIMD_COLUMNS / 4 + 1,
    // The memory holds the queries, a panel, and the scores, which give way to the weights.
    PANEL_START = ROWS * QUERY_PITCH,
    SCORES_START = PANEL_START + BLOCK * PANEL_PITCH,
    WORDS = SCORES_START + ROWS * SCORE_PITCH,
  };
  static_assert(BLOCK == LANES || BLOCK == 2 * LANES, "a block has a bit for each position");
  static_assert(LOADS * LOAD_STEP == BLOCK && TEAMS <= ROWS, "the threads divide the work evenly");
  static_assert(THREADS / LANES * 8 * STRIP_PITCH <= WORDS, "the result passes through the memory");
  using Scores = MatrixTile<Element, SIMD_ROWS, SIMD_POSITIONS>;
  using Results = MatrixTile<Element, SIMD_ROWS, SIMD_COLUMNS>;

  INLINE static const threadgroup Element* elements(const threadgroup uint4* words) {
    return reinterpret_cast<const threadgroup Element*>(words);
  }

  INLINE static void put(threadgroup uint4* words, Run<Element> run) {
    UNROLL for (uint i = 0; i < RUN_WORDS; ++i) { words[i] = run.words[i]; }
  }

  INLINE static Run<T> zero_unless(bool is_kept, Run<T> run) {
    const uint mask = 0u - uint(is_kept);
    UNROLL for (uint i = 0; i < 2 * sizeof(T); ++i) {
      run.words[i / 4][i % 4] = run.words[i / 4][i % 4] & mask;
    }
    return run;
  }

  // Columns past the head's end are zero, so that the keys' do not count.
  INLINE static void stage_queries(threadgroup uint4* memory,
                                   const device T* queries,
                                   uint count,
                                   uint size,
                                   uint thread_index) {
    constexpr uint ROW_RUNS = KEY_PANELS * PANEL_RUNS;
    UNROLL for (uint first = 0; first < ROWS * ROW_RUNS; first += THREADS) {
      const uint index = first + thread_index;
      const uint row = index / ROW_RUNS;
      const uint column = index % ROW_RUNS * RUN_VALUES;
      const Run<T> run = read_run<true>(
          queries, min(row, count - 1) * size + min(column, size - RUN_VALUES), size);
      if (ROWS * ROW_RUNS % THREADS != 0 && row >= ROWS) continue;
      put(memory + row * QUERY_PITCH + index % ROW_RUNS * RUN_WORDS,
          RunCast<Element, T>::of(zero_unless(column < size, run)));
    }
  }

  // Past the share's end or the head's, it reads that end again.
  INLINE static void load(thread Run<T>* runs,
                          const device T* head,
                          uint size,
                          uint panel,
                          Share share,
                          uint first,
                          uint thread_index,
                          constant FloatAttentionParams& params) {
    const uint column = panel * PANEL + thread_index % PANEL_RUNS * RUN_VALUES;
    UNROLL for (uint i = 0; i < LOADS; ++i) {
      const uint slot = slot_in(share, first + i * LOAD_STEP + thread_index / PANEL_RUNS, params);
      runs[i] = run_of_slot<T>(head, slot, column, size);
    }
  }

  // Waits until no simdgroup needs the panel before.
  INLINE static void stage(threadgroup uint4* memory,
                           const thread Run<T>* runs,
                           uint thread_index) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    threadgroup uint4* own = memory + PANEL_START + thread_index / PANEL_RUNS * PANEL_PITCH +
                             thread_index % PANEL_RUNS * RUN_WORDS;
    UNROLL for (uint i = 0; i < LOADS; ++i) {
      put(own + i * LOAD_STEP * PANEL_PITCH, RunCast<Element, T>::of(runs[i]));
    }
  }

  // A bit for each of the block's positions that is padding. A lane has read one of every 32.
  INLINE static ulong padding_of(const thread uchar* kept, uint lane) {
    ulong padding = 0;
    UNROLL for (uint i = 0; i < BLOCK / LANES; ++i) {
      padding |= ulong(simd_sum(uint(kept[i] == 0) << lane)) << (i * LANES);
    }
    return padding;
  }

  // A weight of zero would not hide a NaN.
  INLINE static void clear_padding(thread Run<T>* runs, ulong padding, uint thread_index) {
    const ulong own = padding >> (thread_index / PANEL_RUNS);
    UNROLL for (uint i = 0; i < LOADS; ++i) {
      runs[i] = zero_unless((own >> (i * LOAD_STEP) & 1) == 0, runs[i]);
    }
  }

  INLINE static void stage_keys(threadgroup uint4* memory,
                                thread Run<T>* runs,
                                CacheShare<T> cache,
                                uint panel,
                                uint first,
                                uint thread_index,
                                constant FloatAttentionParams& params) {
    const uint size = uint(params.key_size);
    if (!AHEAD) {
      load(runs, cache.keys, size, panel, cache.share, first,
           unhoisted(thread_index, first + panel), params);
    }
    stage(memory, runs, thread_index);
    if (!AHEAD) return;
    if (IS_PAIRED) {
      load(runs, cache.keys, size, 0, cache.share, first + BLOCK, thread_index, params);
      return;
    }
    const bool is_last = panel + 1 == KEY_PANELS;
    load(runs, is_last ? cache.values : cache.keys, is_last ? uint(params.value_size) : size,
         is_last ? 0 : panel + 1, cache.share, first, thread_index, params);
  }

  INLINE static void stage_values(threadgroup uint4* memory,
                                  thread Run<T>* runs,
                                  CacheShare<T> cache,
                                  uint panel,
                                  uint first,
                                  ulong padding,
                                  uint thread_index,
                                  constant FloatAttentionParams& params) {
    const uint size = uint(params.value_size);
    runs += HELD_RUNS - LOADS;
    if (!AHEAD) load(runs, cache.values, size, panel, cache.share, first, thread_index, params);
    if (padding != 0) clear_padding(runs, padding, thread_index);
    stage(memory, runs, thread_index);
    if (!AHEAD) return;
    if (IS_PAIRED) {
      load(runs, cache.values, size, 0, cache.share, first + BLOCK, thread_index, params);
      return;
    }
    const bool is_last = panel + 1 == VALUE_PANELS;
    load(runs, is_last ? cache.keys : cache.values, is_last ? uint(params.key_size) : size,
         is_last ? 0 : panel + 1, cache.share, is_last ? first + BLOCK : first, thread_index,
         params);
  }

  // Adds the queries' products with the staged panel of the keys.
  INLINE static void score(thread typename Scores::Sums& products,
                           const threadgroup uint4* memory,
                           uint panel,
                           uint size,
                           uint simdgroup,
                           uint lane) {
    const threadgroup Element* queries =
        elements(memory + simdgroup / SHARERS * SIMD_ROWS * QUERY_PITCH) + panel * PANEL;
    const threadgroup Element* keys =
        elements(memory + PANEL_START + simdgroup % SHARERS * SIMD_POSITIONS * PANEL_PITCH);
    const uint depth = whole_steps<STEP, PANEL>(size - panel * PANEL);
    NO_UNROLL for (uint k = 0; k < depth; k += STEP) {
      Scores::template multiply_add<STEP, QUERY_PITCH * WORD_VALUES, PANEL_PITCH * WORD_VALUES>(
          products, queries + k, keys + k, SIMD_ROWS, lane);
    }
  }

  INLINE static void publish(thread typename Scores::Sums& products,
                             threadgroup uint4* memory,
                             uint simdgroup,
                             uint lane) {
    threadgroup uint4* own = memory + SCORES_START + simdgroup / SHARERS * SIMD_ROWS * SCORE_PITCH +
                             simdgroup % SHARERS * SIMD_POSITIONS / 4;
    UNROLL for (uint strip = 0; strip < SIMD_ROWS / 8; ++strip) {
      threadgroup float* out = reinterpret_cast<threadgroup float*>(own + 8 * strip * SCORE_PITCH);
      Scores::template store_strip<4 * SCORE_PITCH>(products, strip, out, lane);
    }
  }

  // Neighbouring lanes have different queries, and so different banks.
  INLINE static uint own_row(uint simdgroup, uint lane) {
    return simdgroup * TEAMS + lane % TEAMS;
  }

  // Turns a query's products into weights. Returns what its earlier sums must be multiplied by.
  INLINE static float soften(thread QuerySoftmax& state,
                             threadgroup uint4* memory,
                             uint position,
                             ulong padding,
                             uint simdgroup,
                             uint lane,
                             constant FloatAttentionParams& params) {
    threadgroup uint4* row = memory + SCORES_START + own_row(simdgroup, lane) * SCORE_PITCH;
    const uint first = lane / TEAMS * LANE_SCORES;
    float scores[LANE_SCORES];
    UNROLL for (uint i = 0; i < LANE_SCORES; i += RUN_VALUES) {
      read_staged(row + (first + i) / 4, scores + i);
    }
    // A positive factor can wait for the exponential's own multiply-add.
    float factor = float_param(params.scale) * LOG2_E;
    const float softcap = float_param(params.softcap) * LOG2_E;
    if (softcap != 0.0f || factor <= 0.0f) {
      UNROLL for (uint i = 0; i < LANE_SCORES; ++i) {
        scores[i] = softcap != 0.0f ? soft_capped(scores[i] * factor, softcap) : scores[i] * factor;
      }
      factor = 1.0f;
    }
    // Of a position before the oldest, the difference overflows.
    const uint index = position + first - state.oldest;
    if (padding != 0 || max(index, index + LANE_SCORES - 1) >= state.seen) {
      const ulong own = padding >> first;
      UNROLL for (uint i = 0; i < LANE_SCORES; ++i) {
        if (index + i >= state.seen || (own >> i & 1) != 0) scores[i] = -INFINITY;
      }
    }

    // In several chains, since each step waits for the one before it.
    float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
    UNROLL for (uint i = 4; i < LANE_SCORES; ++i) { peaks[i % 4] = max(peaks[i % 4], scores[i]); }
    const float peak =
        factor * max_across<TEAMS, LANES>(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])));
    const float largest = peak > state.largest + HEADROOM ? peak : state.largest;
    const float fade = exp2(state.largest - largest);
    state.largest = largest;
    state.total *= fade;
    // Narrower weights lie where other lanes' scores did.
    simdgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (uint run = 0; run < LANE_SCORES; run += RUN_VALUES) {
      float total = 0.0f;
      UNROLL for (uint i = run; i < run + RUN_VALUES; ++i) {
        scores[i] = exp2(fma(scores[i], factor, -largest));
        total += scores[i];
      }
      state.total += total;
      put(row + (first + run) / WORD_VALUES, narrow<Element>(scores + run));
    }
    return fade;
  }

  // Adds the staged panel of the values, weighted.
  INLINE static void weigh(thread typename Results::Sums& sums,
                           const threadgroup uint4* memory,
                           uint positions,
                           uint simdgroup,
                           uint lane) {
    constexpr uint DEPTH = STEP < BLOCK ? STEP : BLOCK;
    constexpr uint PITCH = PANEL_PITCH * WORD_VALUES;
    const threadgroup Element* weights =
        elements(memory + SCORES_START + simdgroup / SHARERS * SIMD_ROWS * SCORE_PITCH);
    const threadgroup Element* values =
        elements(memory + PANEL_START) + simdgroup % SHARERS * SIMD_COLUMNS;
    const uint depth = whole_steps<DEPTH, BLOCK>(positions);
    NO_UNROLL for (uint k = 0; k < depth; k += DEPTH) {
      Results::template multiply_add<DEPTH, SCORE_PITCH * WORD_VALUES, PITCH, true>(
          sums, weights + k, values + k * PITCH, SIMD_ROWS, lane);
    }
  }

  // Which lane holds which sum is unspecified, so a strip of eight rows passes through the memory.
  // Returns the lane's row there, which it shares with three others.
  INLINE static const threadgroup uint4* take(thread typename Results::Sums& sums,
                                              uint strip,
                                              threadgroup uint4* memory,
                                              uint simdgroup,
                                              uint lane) {
    threadgroup uint4* room = memory + simdgroup * 8 * STRIP_PITCH;
    simdgroup_barrier(mem_flags::mem_threadgroup);
    Results::template store_strip<4 * STRIP_PITCH>(
        sums, strip, reinterpret_cast<threadgroup float*>(room), lane);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    return room + lane / GROUP_RUNS * STRIP_PITCH;
  }
};
