// Chooses the best of a row's tiles, with a threadgroup for each row.
#include "choosing.h"

template <typename Id>
kernel void greedy_token(const device Best* bests [[buffer(0)]],
                         device Id* chosen [[buffer(1)]],
                         const device Id* ends [[buffer(2)]],
                         constant ChoiceParams& params [[buffer(3)]],
                         uint row [[threadgroup_position_in_grid]],
                         uint simdgroup [[simdgroup_index_in_threadgroup]],
                         uint lane [[thread_index_in_simdgroup]]) {
  threadgroup uint shares[CHOICE_SIMDGROUPS];
  const Group group = {simdgroup, lane, shares};
  const Sequence<Id> sequence = read_sequence<Id>(chosen, ends, row, params, group);
  const device Best* tiles = bests + row * ulong(params.tiles);

  Best best = no_best();
  for (uint tile = thread_of(group); tile < uint(params.tiles); tile += CHOICE_THREADS) {
    best = better(best, Best{tiles[tile].key, tiles[tile].token});
  }
  record<Id>(Id(group_best(group, best).token), sequence, chosen, ends, row, params, group);
}
