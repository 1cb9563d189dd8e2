// How one threadgroup reads a row of keys quickly: it lists the blocks that can matter, and sweeps
// only those.
#include "draw.h"

// Thread t looks after blocks t, t + CHOICE_THREADS and so on, with a bit of one word for each.
constant constexpr uint MOST_BLOCKS = 32 * CHOICE_THREADS;

struct Keys {
  const device uint4* quads;
  uint count;  // of the quads to sweep
  bool is_listed;
  const threadgroup ushort* blocks;
};

// The blocks whose bits are set in the threads' `wanted`. They replace the last list.
INLINE Keys list_blocks(uint wanted,
                        const device uint4* quads,
                        threadgroup ushort* list,
                        Group group) {
  uint count = popcount(wanted);
  uint slot = 0;
  UNROLL for (uint distance = 1; distance < LANES; distance *= 2) {
    const uint neighbours = simd_shuffle_xor(count, ushort(distance));
    slot += (group.lane & distance) != 0 ? neighbours : 0u;
    count += neighbours;
  }
  const uint share = share_among(group, count);
  slot += simd_sum(group.lane < group.simdgroup ? share : 0u);
  for (uint block = thread_of(group); wanted != 0; block += CHOICE_THREADS, wanted >>= 1) {
    if ((wanted & 1) != 0) list[slot++] = ushort(block);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return {quads, simd_sum(share) * LANES, true, list};
}

// Calls Tally::add with this thread's share of the keys, and maybe some of -inf. It loads LOADS
// quads at a time.
template <uint LOADS, typename Tally>
INLINE void sweep(Keys keys, thread Tally& tally, Group group) {
  for (uint first = thread_of(group); first < keys.count; first += LOADS * CHOICE_THREADS) {
    uint places[LOADS];
    uint4 quads[LOADS];
    UNROLL for (uint i = 0; i < LOADS; ++i) {
      const uint quad = min(first + i * CHOICE_THREADS, keys.count - 1);
      places[i] = keys.is_listed ? keys.blocks[quad / LANES] * LANES + group.lane : quad;
      quads[i] = keys.quads[places[i]];
    }
    UNROLL for (uint i = 0; i < LOADS; ++i) {
      // Given a branch here, a compiler would move each load into it.
      const bool is_inside = first + i * CHOICE_THREADS < keys.count;
      UNROLL for (uint j = 0; j < QUAD_TOKENS; ++j) {
        const uint key = is_inside ? uint(quads[i][j]) : key_of(-INFINITY);
        Tally::add(tally, key, places[i] * QUAD_TOKENS + j);
      }
    }
  }
}
