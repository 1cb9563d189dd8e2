// How attention divides a ring of positions among its splits.
#include "common.h"

// The positions of one split. Position `first + i` is in slot `slot + i`, or wraps.
struct Share {
  uint first;
  uint count;
  uint slot;
};

// The splits share what the cache holds now, not its capacity, in multiples of STEP.
template <uint STEP>
INLINE Share share_of(uint oldest, uint end, uint split, uint splits, uint capacity) {
  const uint seen = end - oldest;
  const uint most = divide_up(divide_up(seen, STEP), splits) * STEP;
  const uint before = min(split * most, seen);
  return {oldest + before, min(most, seen - before), (oldest + before) % capacity};
}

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
