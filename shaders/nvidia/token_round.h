// DEPTH values of every token of a tile, on their way through registers into threadgroup memory as
// right operands, in the order in which the lanes decode K. A *turn* is one run of each of four
// neighbouring slices. Four lanes copy a turn of a token, and their neighbours its other turns.
#include "nvidia/warpgroup_mma.h"

template <uint DEPTH, typename Shape>
struct TokenRound {
  using Slice = typename Shape::Format::Slice;
  enum : uint {
    TURNS = DEPTH / (4 * RUN_VALUES),
    // The tokens that a simdgroup copies at once, and that all of them do.
    OWN_TOKENS = 8 / TURNS,
    PASS_TOKENS = Shape::SIMDGROUPS * OWN_TOKENS,
    PASSES = Shape::TOKENS / PASS_TOKENS,
    // The spare words put a token's turns in different banks.
    TURN_WORDS = Shape::TOKENS / 8 * QUARTET_WORDS + OWN_TOKENS,
    WORDS = TURNS * TURN_WORDS,
  };
  static_assert(4 % Slice::INTERLEAVED == 0, "four slices cover one stretch of K");
  static_assert(PASS_TOKENS % 8 == 0 && Shape::TOKENS % PASS_TOKENS == 0, "passes are alike");

  const uint4* first;
  // Where tokens lie evenly, the low half of each is enough, which spares a tall tile's registers.
  long distances[PASSES];
  bool are_near;
  uint4 runs[PASSES];
  // The word of a round that this lane names to `store_blocks`, in the first pass.
  uint place;

  template <typename Places>
  TokenRound(const Places& places, uint simdgroup, uint lane) {
    const uint turn = lane / 4 % TURNS;
    const uint run =
        Slice::first_run(turn / Slice::RUNS * 4 + lane % 4) + Slice::step(turn % Slice::RUNS);
    const auto start_of = [&](uint token) {
      return reinterpret_cast<const uint4*>(Places::token(places, token));
    };
    first = start_of(0) + run;
    are_near = Places::IS_STRIDED;
    UNROLL for (uint pass = 0; pass < PASSES; ++pass) {
      const uint token = pass * PASS_TOKENS + simdgroup * OWN_TOKENS + lane / 4 / TURNS;
      distances[pass] = start_of(token) - start_of(0);
    }
    const uint token = simdgroup * OWN_TOKENS + lane % 8 / TURNS;
    place =
        lane % TURNS * TURN_WORDS + token / 8 * QUARTET_WORDS + lane / 8 * BLOCK_WORDS + token % 8;
  }

  void fetch(uint k) {
    const uint4* from = first + k / RUN_VALUES;
    UNROLL for (uint pass = 0; pass < PASSES; ++pass) {
      runs[pass] = are_near ? from[uint(distances[pass])] : from[distances[pass]];
    }
  }

  void store(uint4* words) const {
    UNROLL for (uint pass = 0; pass < PASSES; ++pass) {
      store_blocks(words + place + pass * (PASS_TOKENS / 8) * QUARTET_WORDS, runs[pass]);
    }
    show_stores_to_products();
  }
};
