// The routing plan: a chunk's entries in (expert, entry) order, in tiles of one expert each. It is
// made without atomics, so it is the same on every run.
#include "common.h"

// Tile t's entries are in the slots from t * height, and its other slots hold -1. The tiles that
// are not needed come last, with expert -1 and no entries; their slots are not written.
struct RouteTile {
  int expert;
  int entries;
};

struct RouteParams {
  long entries;
  long first_entry;  // the chunk's, among all the ids
  long experts;
  long height;
  long tiles;
};

struct Scan {
  // The sum over the threads before this one, and over all.
  uint before;
  uint total;
};

// Every thread of the threadgroup must call this. `totals` has a word for each simdgroup.
template <uint SIMDGROUPS>
INLINE Scan scan_threads(uint value, threadgroup uint* totals, uint simdgroup, uint lane) {
  Scan scan = {0, 0};
  UNROLL for (uint distance = 1; distance < LANES; distance *= 2) {
    const uint neighbours = simd_shuffle_xor(value, ushort(distance));
    if ((lane & distance) != 0) scan.before += neighbours;
    value += neighbours;
  }
  if (lane == 0) totals[simdgroup] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (uint s = 0; s < SIMDGROUPS; ++s) {
    if (s < simdgroup) scan.before += totals[s];
    scan.total += totals[s];
  }
  return scan;
}
