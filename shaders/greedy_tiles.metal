// The highest logit of each tile of a row, for greedy_token.metal.
#include "choosing.h"

template <typename T, uint LOADS>
kernel void greedy_tiles(const device T* logits [[buffer(0)]],
                         device Best* bests [[buffer(1)]],
                         constant ChoiceParams& params [[buffer(2)]],
                         uint tile [[threadgroup_position_in_grid]],
                         uint simdgroup [[simdgroup_index_in_threadgroup]],
                         uint lane [[thread_index_in_simdgroup]]) {
  threadgroup uint shares[CHOICE_SIMDGROUPS];
  const Group group = {simdgroup, lane, shares};
  const device T* row = logits + tile / uint(params.tiles) * ulong(params.stride);
  const uint first = tile % uint(params.tiles) * LOADS * CHOICE_THREADS + thread_of(group);

  Best best = no_best();
  UNROLL for (uint i = 0; i < LOADS; ++i) {
    // Reading the last token again does no harm, and lets all the loads go together.
    const uint token = min(first + i * CHOICE_THREADS, uint(params.vocabulary) - 1);
    best = better(best, Best{key_of(float(row[token])), token});
  }
  best = group_best(group, best);
  if (thread_of(group) == 0) {
    bests[tile].key = best.key;
    bests[tile].token = best.token;
  }
}
