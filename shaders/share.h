// How attention divides a ring of positions among its splits.
#include "common.h"

// The positions of one split. Position `first + i` is in slot `slot + i`, or wraps.
struct Share {
  uint first;
  uint count;
  uint slot;
};

// The splits share what the cache holds now, not its capacity, in multiples of STEP.
// If a small cache has a split for every LEAST positions, the capacity changes no share.
template <uint STEP, uint LEAST = 0>
INLINE Share share_of(uint oldest, uint end, uint split, uint splits, uint capacity) {
  const uint seen = end - oldest;
  const uint most = max(divide_up(divide_up(seen, STEP), splits), divide_up(LEAST, STEP)) * STEP;
  const uint before = min(split * most, seen);
  return {oldest + before, min(most, seen - before), (oldest + before) % capacity};
}

// The first position from `low` on that is not padding, or else `high`. All the padding must come
// first. The whole simdgroup searches, and each trip to memory leaves one part in LANES.
template <typename Marks>
INLINE uint after_padding(Marks marks, uint low, uint high, uint lane) {
  while (low < high) {
    const uint step = divide_up(high - low, LANES);
    const uint probe = low + lane * step;
    const bool is_padding = Marks::is_padding(marks, min(probe, high - 1)) && probe < high;
    const uint count = uint(simd_sum(is_padding ? 1.0f : 0.0f));
    if (count == 0) break;
    high = min(high, low + count * step);
    low += (count - 1) * step + 1;
  }
  return low;
}

// A sequence's row of an attention mask.
struct Kept {
  const device uchar* keep;

  INLINE static bool is_padding(Kept row, uint position) { return row.keep[position] == 0; }
};

// Past the share's end it is the last slot again, which keeps branches away from the loads.
template <typename Params>
INLINE uint slot_in(Share share, uint index, constant Params& params) {
  const uint slot = min(share.slot + index, share.slot + share.count - 1);
  // Of a slot that has not wrapped, the difference overflows.
  return min(slot, slot - uint(params.capacity));
}

// `value` itself, since an index into a share is far below 2^31. A compiler cannot know that, so it
// does not work out the addresses that follow from it ahead of the loop, each in a register.
INLINE uint unhoisted(uint value, uint index) {
  return value + (index >> 31);
}
