// direct.h for Hopper, at any number of tokens. The tensor cores read the tokens from threadgroup
// memory themselves, and multiply one run while the lanes decode the next.
#include "nvidia/fragment_sums.h"
#include "nvidia/fragments.h"
#include "nvidia/packed_stage.h"
#include "nvidia/token_round.h"

template <uint STEP_BYTES, uint ROW_WORDS, uint LEAST_ROUND>
struct WarpgroupFragments {};

template <uint STEP_BYTES, uint ROW_WORDS, uint LEAST_ROUND, typename Shape>
struct TiledProduct<WarpgroupFragments<STEP_BYTES, ROW_WORDS, LEAST_ROUND>, Shape> {
  using Format = typename Shape::Format;
  using Slice = typename Format::Slice;
  using T = typename Shape::T;
  static constexpr uint ROUND_DEPTH =
      LEAST_ROUND > 4 * Format::SLICE_VALUES ? LEAST_ROUND : 4 * Format::SLICE_VALUES;
  using Weights = PackedStage<STEP_BYTES, ROW_WORDS, Shape>;
  using Tokens = TokenRound<ROUND_DEPTH, Shape>;
  using Held = FragmentSums<Shape>;
  static_assert(sizeof(T) == 2, "a word holds two values");
  static_assert(Shape::SIMD_TOKENS == Shape::TOKENS && Shape::SIMDGROUPS % 4 == 0,
                "four simdgroups multiply the same tokens");
  enum : uint {
    OWN_ROWS = Weights::OWN_ROWS,
    ROUNDS = Shape::DEPTH / ROUND_DEPTH,
    STRIP_STRIDE = Held::STRIP_STRIDE,
    // Each sharer has a stretch of its own: two rounds of tokens and its simdgroups' weights, and
    // afterwards their sums.
    TOKEN_WORDS = 2 * Tokens::WORDS,
    OPERAND_WORDS = Weights::WORDS + (TOKEN_WORDS + Shape::SIMDGROUPS - 1) / Shape::SIMDGROUPS,
    OWN_WORDS = OPERAND_WORDS > uint(Held::WORDS) ? uint(OPERAND_WORDS) : uint(Held::WORDS),
    SHARER_WORDS = Shape::SIMDGROUPS * OWN_WORDS,
    STAGING_WORDS = Shape::SHARERS * SHARER_WORDS,
  };
  struct Sums {};

  // Barrier 0 is the whole threadgroup's.
  static void await_sharer(uint sharer) {
    asm volatile("bar.sync %0, %1;" ::"r"(Shape::SHARERS == 1 ? 0 : 1 + sharer),
                 "n"(Shape::SIMDGROUPS * LANES)
                 : "memory");
  }

  static void add_turn(Held& sums, const uint4* weights, uint tokens) {
    begin_products();
    UNROLL for (uint i = 0; i < 4; i += 2) {
      UNROLL for (uint r = 0; r < OWN_ROWS; r += 2) {
        const uint left[4] = {weights[r][i], weights[r + 1][i], weights[r][i + 1],
                              weights[r + 1][i + 1]};
        multiply_async<T, Shape::TOKENS>(sums.parts[r / 2][0], left, tokens + i * BLOCK_WORDS);
      }
    }
    end_products();
  }

  template <typename Places>
  static void multiply(
      Sums&, const Places& places, Stretch stretch, uint4* staging, uint simdgroup, uint lane) {
    const uint tile = simdgroup % Shape::SIMDGROUPS;
    // The shuffle tells the compiler that the lanes agree, as these instructions require.
    const uint sharer =
        Shape::SHARERS == 1 ? 0 : __shfl_sync(~0u, simdgroup / Shape::SIMDGROUPS, 0);
    const uint end_step = stretch.end_group / Shape::STEP_GROUPS;
    uint step = stretch.first_group / Shape::STEP_GROUPS + sharer;
    uint4* token_words = staging + sharer * SHARER_WORDS;
    const Weights weights(places, Shape::first_row(tile),
                          token_words + TOKEN_WORDS + tile * Weights::WORDS, lane);
    weights.fetch(0, step, end_step);

    // Past the end the last step is read again, which keeps branches out of the loop.
    const auto k_of = [&](uint round) {
      return min(step + round / ROUNDS * Shape::SHARERS, end_step - 1) * Shape::DEPTH +
             round % ROUNDS * ROUND_DEPTH;
    };
    Tokens tokens(places, tile, lane);
    tokens.fetch(k_of(0));
    tokens.store(token_words);
    tokens.fetch(k_of(1));

    Held sums;
    constexpr uint SUM_COUNT = sizeof(sums.parts) / sizeof(float);
    settle<SUM_COUNT>(sums.parts[0][0]);
    for (uint stage = 0; step < end_step; step += Shape::SHARERS, stage ^= 1) {
      weights.fetch(stage ^ 1, step + Shape::SHARERS, end_step);
      PackedRow<true> rows[OWN_ROWS];
      weights.await(stage, step, rows);
      UNROLL for (uint round = 0; round < ROUNDS; ++round) {
        const uint side = ROUNDS == 1 ? stage : round % 2;
        const uint right = right_operand(token_words + side * Tokens::WORDS);
        RunCodes codes[OWN_ROWS][Slice::RUNS];
        UNROLL for (uint turn = 0; turn < Tokens::TURNS; ++turn) {
          const uint slice = (round * Tokens::TURNS + turn) / Slice::RUNS * 4 + lane % 4;
          uint4 decoded[OWN_ROWS];
          UNROLL for (uint r = 0; r < OWN_ROWS; ++r) {
            // A slice is read at once, since the compiler shares no load across a product.
            UNROLL for (uint j = 0; turn % Slice::RUNS == 0 && j < Slice::RUNS; ++j) {
              codes[r][j] = codes_of(Format(), rows[r], slice, j);
            }
            decoded[r] = Fragment<T, Format>::of(rows[r], codes[r][turn % Slice::RUNS]);
          }
          if (turn == 0) {
            // This round's tokens are then whole, and nothing reads the last round's.
            await_products<0>();
            await_sharer(sharer);
          }
          add_turn(sums, decoded, right + turn * Tokens::TURN_WORDS);
          if (turn == 0) {
            tokens.store(token_words + (side ^ 1) * Tokens::WORDS);
            tokens.fetch(k_of(round + 2));
          } else {
            await_products<1>();
          }
        }
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);
      await_products<0>();
    }
    settle<SUM_COUNT>(sums.parts[0][0]);
    await_sharer(sharer);
    sums.publish(staging + simdgroup * OWN_WORDS, lane);
  }

  static const float* strip(Sums&, uint index, uint4* staging, uint simdgroup, uint lane) {
    return Held::template strip<OWN_WORDS>(index, staging, simdgroup, lane);
  }
};
