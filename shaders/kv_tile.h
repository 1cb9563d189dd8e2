// The steps of attention for a tile of queries, over a block of the packed cache. Both products run
// on the matrix units, in float, as `left[ROWS, DEPTH] * right[BLOCK, DEPTH]^T`.
//
// For the scores, `left` holds queries and `right` keys. For the result, `left` is one of two slabs
// of weights, and `right` a panel of the values' columns, transposed.
#include "kv_codes.h"
#include "kv_params.h"
#include "query_tile.h"
#include "target/matrix_tile.h"

INLINE ulong row_in(QueryTile tile, uint place) {
  return head_in(tile, place) * ulong(tile.tokens) + token_in(tile, place);
}

// A query's running softmax, which the four threads of its row keep. Each has its own `total`.
struct RowSoftmax {
  uint oldest;
  uint seen;
  float mean_score;
  float largest;
  float total;
};

template <typename KeyCodes, typename ValueCodes, typename Table, uint SIZE>
struct TileAttention {
  enum : uint {
    THREADS = 8 * LANES,
    DEPTH = GROUP_VALUES,
    ROWS = THREADS / GROUP_RUNS,
    BLOCK = 2 * DEPTH,
    STEP = 16,
    // One spare word puts successive rows in different banks.
    ROW_WORDS = DEPTH / 4 + 1,
    STRIDE = 4 * ROW_WORDS,
    SLAB_WORDS = ROWS * ROW_WORDS,
    LAST_RUN = SIZE / RUN_VALUES - 1,
  };
  static_assert(ROWS == BLOCK, "a thread stages one run of each operand");
  using Tile = MatrixTile<float, 16, DEPTH>;
  using Sums = typename Tile::Sums;

  struct Memory {
    threadgroup uint4* left;
    threadgroup uint4* right;
    // The block's keys', and then its values'.
    threadgroup uint4* scales;
    Table table;
  };

  INLINE static threadgroup float* floats(threadgroup uint4* words) {
    return reinterpret_cast<threadgroup float*>(words);
  }

  // Two simdgroups share 16 rows of `left`, and each takes half of `right`.
  INLINE static void multiply_add(thread Sums& sums,
                                  threadgroup uint4* left,
                                  threadgroup uint4* right,
                                  uint simdgroup,
                                  uint lane) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const threadgroup float* rows = floats(left) + simdgroup / 2 * 16 * STRIDE;
    const threadgroup float* columns = floats(right) + simdgroup % 2 * DEPTH * STRIDE;
    // Unrolled, each load's address would keep a register throughout the kernel.
    NO_UNROLL for (uint k = 0; k < DEPTH; k += STEP) {
      Tile::template multiply_add<STEP, STRIDE>(sums, rows + k, columns + k, 16, lane);
    }
  }

  // Leaves the queries' products with the block's keys in the slabs, and the block's scales.
  INLINE static void score(Memory memory,
                           const device float* query,
                           PackedHead head,
                           Share share,
                           uint first,
                           uint simdgroup,
                           uint lane,
                           constant AttentionParams& params) {
    const uint thread_index = simdgroup * LANES + lane;
    const uint row = thread_index / GROUP_RUNS;
    const uint own_word = row * ROW_WORDS + lane % GROUP_RUNS * 2;
    const uint slot = slot_in(share, first + row, params);
    const float scale = head.scales[2 * ulong(slot) + lane % 2];
    Sums products;
    Tile::clear(products);
    NO_UNROLL for (uint step = 0; step <= LAST_RUN; step += GROUP_RUNS) {
      const uint run = min(step + lane % GROUP_RUNS, uint(LAST_RUN));
      float values[RUN_VALUES];
      widen(read_run<true>(query, run * RUN_VALUES, SIZE), values);
      if (SIZE % DEPTH != 0 && step + lane % GROUP_RUNS > LAST_RUN) {
        UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { values[i] = 0.0f; }
      }
      const typename KeyCodes::Words words = codes_of_slot<KeyCodes, SIZE>(head.keys, slot, run);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      write_staged(memory.left + own_word, values);
      KeyCodes::levels(words, memory.table, run, values);
      write_staged(memory.right + own_word, values);
      multiply_add(products, memory.left, memory.right, simdgroup, lane);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (lane % GROUP_RUNS < 2) floats(memory.scales)[lane % 2 * BLOCK + row] = scale;
    threadgroup float* slab = floats(memory.left + simdgroup % 2 * SLAB_WORDS);
    UNROLL for (uint strip = 0; strip < 2; ++strip) {
      threadgroup float* out = slab + (simdgroup / 2 * 16 + strip * 8) * STRIDE;
      Tile::template store_strip<STRIDE>(products, strip, out, lane);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // Turns the products into weights, of which a thread takes a run in each slab. Returns what the
  // row's earlier sums must be multiplied by.
  INLINE static float soften(
      thread RowSoftmax& state, Memory memory, uint position, float softcap, uint thread_index) {
    const uint run = thread_index % GROUP_RUNS;
    threadgroup uint4* own = memory.left + thread_index / GROUP_RUNS * ROW_WORDS + 2 * run;
    const threadgroup uint4* own_scales = memory.scales + 2 * run;
    float scores[RUN_VALUES], scales[RUN_VALUES];
    float peak = -INFINITY;
    NO_UNROLL for (uint slab = 0; slab < 2; ++slab) {
      read_staged(own + slab * SLAB_WORDS, scores);
      read_staged(own_scales + slab * DEPTH / 4, scales);
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        scores[i] = fma(scores[i], scales[i], state.mean_score);
      }
      if (softcap != 0.0f) {
        UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
          scores[i] = soft_capped(scores[i], softcap);
        }
      }
      // Of a position before the oldest, the difference overflows.
      const uint index = position + slab * DEPTH + run * RUN_VALUES - state.oldest;
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        if (index + i >= state.seen || scales[i] < 0.0f) scores[i] = -INFINITY;
        peak = scores[i] > peak ? scores[i] : peak;
      }
      write_staged(own + slab * SLAB_WORDS, scores);
    }

    peak = max_across<1, GROUP_RUNS>(peak);
    float fade = 1.0f;
    if (peak > state.largest) {
      fade = exp2(state.largest - (peak + HEADROOM));
      state.largest = peak + HEADROOM;
      state.total *= fade;
    }
    NO_UNROLL for (uint slab = 0; slab < 2; ++slab) {
      read_staged(own + slab * SLAB_WORDS, scores);
      read_staged(own_scales + (BLOCK + slab * DEPTH) / 4, scales);
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) {
        const float weight = exp2(scores[i] - state.largest);
        state.total += weight;
        // A weight of zero would not hide a scale of NaN.
        scores[i] = scores[i] == -INFINITY ? 0.0f : weight * scales[i];
      }
      write_staged(own + slab * SLAB_WORDS, scores);
    }
    return fade;
  }

  // Adds the block's weighted values, in the panel of BLOCK columns from `first_column`.
  INLINE static void weigh(thread Sums& sums,
                           Memory memory,
                           PackedHead head,
                           Share share,
                           uint first,
                           uint first_column,
                           uint simdgroup,
                           uint lane,
                           constant AttentionParams& params) {
    const uint run = min(first_column / RUN_VALUES + simdgroup, uint(LAST_RUN));
    threadgroup float* own = floats(memory.right) + simdgroup * RUN_VALUES * STRIDE + lane;
    NO_UNROLL for (uint slab = 0; slab < 2; ++slab) {
      const uint slot = slot_in(share, first + slab * DEPTH + lane, params);
      float levels[RUN_VALUES];
      ValueCodes::levels(codes_of_slot<ValueCodes, SIZE>(head.values, slot, run), memory.table, run,
                         levels);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      UNROLL for (uint i = 0; i < RUN_VALUES; ++i) { own[i * STRIDE] = levels[i]; }
      multiply_add(sums, memory.left + slab * SLAB_WORDS, memory.right, simdgroup, lane);
    }
  }

  // Registers cannot be indexed, so a loop over the panels works on the first, and then calls this.
  template <uint PANELS>
  INLINE static void cycle(thread Sums* sums) {
    const Sums first = sums[0];
    UNROLL for (uint panel = 1; panel < PANELS; ++panel) { sums[panel - 1] = sums[panel]; }
    sums[PANELS - 1] = first;
  }

  // A lane's run of one strip of eight rows. Which lane holds which sum is unspecified, so they
  // pass through `right`.
  INLINE static void take(thread Sums& sums,
                          uint strip,
                          Memory memory,
                          thread float* values,
                          uint simdgroup,
                          uint lane) {
    threadgroup uint4* room = memory.right + simdgroup * 8 * ROW_WORDS;
    simdgroup_barrier(mem_flags::mem_threadgroup);
    Tile::template store_strip<STRIDE>(sums, strip, floats(room), lane);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    read_staged(room + lane / GROUP_RUNS * ROW_WORDS + lane % GROUP_RUNS * 2, values);
  }
};
