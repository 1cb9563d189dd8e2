// Samples a token from what draw_blocks.metal left, with a threadgroup for each row and no sort.
//
// Tokens are ranked by logit and then by number, and each filter keeps those from some rank up.
// Top-k and min-p give their ranks directly. Top-p's is seldom needed: if the fastest token passes
// it has won, and if not, the winner ranks above it.
#include "draw_sweep.h"

// On true noise each rejection removes half of the remaining mass on average. After this many the
// search bisects too, so that no noise can make it long.
constant constexpr uint PATIENCE = 8;

struct Row {
  const device float* noise;
  const device uint4* quads;
  const device uint* maxima;
  const device uint4* summaries;
  uint blocks;
  threadgroup ushort* list;
};

INLINE ulong rank_of(uint key, uint token) {
  return ulong(key) << 32 | token;
}

INLINE uint key_at(ulong rank) {
  return uint(rank >> 32);
}

INLINE Keys blocks_reaching(uint key, Row row, Group group) {
  uint wanted = 0;
  for (uint block = thread_of(group); block < row.blocks; block += CHOICE_THREADS) {
    wanted |= uint(row.maxima[block] >= key) << block / CHOICE_THREADS;
  }
  return list_blocks(wanted, row.quads, row.list, group);
}

// How many keys reach the pivot, and the nearest on each side.
struct Census {
  uint pivot;
  uint count;
  uint above;
  uint below;

  INLINE static void add(thread Census& census, uint key, uint) {
    const bool reaches = key >= census.pivot;
    census.count += uint(reaches);
    census.above = min(census.above, reaches ? key : ~0u);
    census.below = max(census.below, reaches ? 0u : key);
  }
};

// The k-th highest key, or `low` if that is higher. No key exceeds `high`.
template <uint LOADS>
INLINE uint kth_highest(uint k, uint low, uint high, Keys keys, Group group) {
  while (low < high) {
    Census census = {high - (high - low) / 2, 0u, ~0u, 0u};
    sweep<LOADS>(keys, census, group);
    const uint count = group_sum(group, census.count);
    const uint nearest = group_max(group, count >= k ? ~census.above : census.below);
    if (count >= k) low = ~nearest;
    if (count <= k) high = count == k ? low : nearest;
  }
  return low;
}

INLINE uint least_key_of_top_k(uint k, uint low, uint top, Row row, Group group) {
  // At least k tokens reach the k-th highest of the blocks' maxima, and about k blocks do.
  const Keys maxima = {reinterpret_cast<const device uint4*>(row.maxima), row.blocks / QUAD_TOKENS,
                       false, row.list};
  if (k <= row.blocks) low = kth_highest<1>(k, low, top, maxima, group);
  return kth_highest<8>(k, low, top, blocks_reaching(low, row, group), group);
}

struct Mass {
  ulong from;
  Scale scale;
  float sum;

  INLINE static void add(thread Mass& mass, uint key, uint token) {
    const float weight = weight_of(key, mass.scale);
    mass.sum += rank_of(key, token) >= mass.from ? weight : 0.0f;
  }
};

INLINE float mass_from(ulong rank, Scale scale, Row row, Group group) {
  Mass mass = {rank, scale, 0.0f};
  sweep<8>(blocks_reaching(key_at(rank), row, group), mass, group);
  return group_sum(group, mass.sum);
}

INLINE float whole_mass(Scale scale, Row row, Group group) {
  float sum = 0.0f;
  for (uint block = thread_of(group); block < row.blocks; block += CHOICE_THREADS) {
    sum += unpack(row.summaries[block]).mass * weight_of(row.maxima[block], scale);
  }
  return group_sum(group, sum);
}

struct Race {
  ulong from;
  Scale scale;
  const device float* noise;
  Best best;

  INLINE static void add(thread Race& race, uint key, uint token) {
    if (rank_of(key, token) < race.from) return;
    const uint speed = speed_of(weight_of(key, race.scale), race.noise[token]);
    race.best = better(race.best, Best{speed, token});
  }
};

INLINE Best fastest_of(Summary summary, Scale scale) {
  return {speed_of(weight_of(summary.key, scale), summary.noise), summary.token};
}

// The rank of the fastest token from `rank` up. There must be one, and -inf must rank lower.
INLINE ulong fastest_from(ulong rank, Scale scale, Row row, Group group) {
  Best best = no_best();
  for (uint block = thread_of(group); block < row.blocks; block += CHOICE_THREADS) {
    const Summary summary = unpack(row.summaries[block]);
    const Best fastest = fastest_of(summary, scale);
    if (rank_of(summary.key, summary.token) >= rank) best = better(best, fastest);
  }
  // A block can hide a faster token only behind one that is faster still, and ranks too low.
  const uint speed = group_max(group, best.key);
  uint wanted = 0;
  for (uint block = thread_of(group); block < row.blocks; block += CHOICE_THREADS) {
    const Summary summary = unpack(row.summaries[block]);
    const bool may_hide = row.maxima[block] >= key_at(rank) &&
                          rank_of(summary.key, summary.token) < rank &&
                          fastest_of(summary, scale).key >= speed;
    wanted |= uint(may_hide) << block / CHOICE_THREADS;
  }
  Race race = {rank, scale, row.noise, best};
  sweep<1>(list_blocks(wanted, row.quads, row.list, group), race, group);
  const uint token = group_best(group, race.best).token;
  return rank_of(reinterpret_cast<const device uint*>(row.quads)[token], token);
}

INLINE int draw(Row row, constant DrawParams& params, Group group) {
  uint top = 0;
  for (uint block = thread_of(group); block < row.blocks; block += CHOICE_THREADS) {
    top = max(top, row.maxima[block]);
  }
  top = group_max(group, top);
  if (top <= key_of(-INFINITY) || top >= key_of(INFINITY)) return NO_TOKEN;
  const Scale scale = {value_of(top), float_param(params.coldness)};

  uint least = key_of(-INFINITY) + 1;
  if (params.top_k > 0) least = least_key_of_top_k(uint(params.top_k), least, top, row, group);
  // Every rank below `low` is filtered, and every rank from `high` up is kept.
  ulong low = rank_of(min(max(least, key_of(scale.top - float_param(params.depth))), top), 0);
  ulong high = low;
  // Top-p keeps a token if the mass above it is less than this.
  float limit = float_param(params.top_p);
  if (limit < 1.0f) {
    limit *= params.top_k > 0 ? mass_from(rank_of(least, 0), scale, row, group)
                              : whole_mass(scale, row, group);
    high = rank_of(top, ~0u);
  }

  for (uint turn = 0;; ++turn) {
    const ulong fastest = fastest_from(low, scale, row, group);
    if (fastest >= high) return int(uint(fastest));
    const ulong middle = low + (high - low) / 2;
    const ulong probe = turn >= PATIENCE && middle > fastest ? middle : fastest;
    const float above = mass_from(probe + 1, scale, row, group);
    if (above > 0.0f && above >= limit) {
      low = probe + 1;
    } else {
      if (probe == fastest) return int(uint(fastest));
      high = probe;
    }
  }
}

template <typename Id>
kernel void draw_token(const device float* noise [[buffer(0)]],
                       const device uint4* quads [[buffer(1)]],
                       const device uint* maxima [[buffer(2)]],
                       const device uint4* summaries [[buffer(3)]],
                       device Id* chosen [[buffer(4)]],
                       const device Id* ends [[buffer(5)]],
                       constant DrawParams& params [[buffer(6)]],
                       uint index [[threadgroup_position_in_grid]],
                       uint simdgroup [[simdgroup_index_in_threadgroup]],
                       uint lane [[thread_index_in_simdgroup]]) {
  threadgroup uint shares[CHOICE_SIMDGROUPS];
  threadgroup ushort list[MOST_BLOCKS];
  const Group group = {simdgroup, lane, shares};
  const Sequence<Id> sequence = read_sequence<Id>(chosen, ends, index, params.choice, group);
  const uint blocks = uint(params.choice.tiles) * CHOICE_SIMDGROUPS;
  const ulong first = ulong(index) * blocks;
  const Row row = {noise + index * ulong(params.choice.vocabulary),
                   quads + first * LANES,
                   maxima + first,
                   summaries + first,
                   blocks,
                   list};
  record<Id>(Id(draw(row, params, group)), sequence, chosen, ends, index, params.choice, group);
}
