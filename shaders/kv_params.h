// Attention over the packed cache. For a few tokens, kv_attend rotates the queries and attends to
// one split of the sequence. For more, kv_queries rotates them and kv_attend_tile attends. Then
// kv_merge joins the splits and rotates back.
#include "softmax.h"
#include "strided_rows.h"

struct AttentionParams {
  StridedRows queries;  // [batch, heads, tokens]
  long key_heads;
  long capacity;
  long splits;
  long window;
  long scale;
  long softcap;
  long has_sinks;
};

// After a rotated query's coordinates come its score against the mean key, and padding.
constant constexpr uint QUERY_EXTRAS = RUN_VALUES;
// A new largest score is raised by this, so that few later ones pass it and fade the sums again.
constant constexpr float HEADROOM = 8.0f;

// Whether the cache lacks a position that some query needs.
INLINE bool is_lost(long length, constant AttentionParams& params) {
  const long first = length - params.queries.inner_size;
  const long oldest = params.window != 0 && first >= params.window ? first + 1 - params.window : 0;
  return first < 0 || length - oldest > params.capacity;
}

// A token sees the positions from `oldest_seen` up to, but not including, `seen_end`.
INLINE uint seen_end(long length, uint token, constant AttentionParams& params) {
  return is_lost(length, params) ? 0 : uint(length - params.queries.inner_size) + token + 1;
}

INLINE uint oldest_seen(uint end, constant AttentionParams& params) {
  return params.window != 0 && end > uint(params.window) ? end - uint(params.window) : 0;
}

// The positions of one split. Position `first + i` is in slot `slot + i`, or wraps.
struct Share {
  uint first;
  uint count;
  uint slot;
};

// The splits share what the cache holds now, not its capacity, in multiples of STEP.
template <uint STEP>
INLINE Share share_of(uint oldest, uint end, uint split, constant AttentionParams& params) {
  const uint seen = end - oldest;
  const uint most = divide_up(divide_up(seen, STEP), uint(params.splits)) * STEP;
  const uint before = min(split * most, seen);
  return {oldest + before, min(most, seen - before), (oldest + before) % uint(params.capacity)};
}

// Past the share's end it is the last slot again, which keeps branches away from the loads.
INLINE uint slot_in(Share share, uint index, constant AttentionParams& params) {
  const uint slot = min(share.slot + index, share.slot + share.count - 1);
  // Of a slot that has not wrapped, the difference overflows.
  return min(slot, slot - uint(params.capacity));
}

// `value` itself, since an index into a share is far below 2^31. A compiler cannot know that, so it
// does not work out the addresses that follow from it ahead of the loop, each in a register.
INLINE uint unhoisted(uint value, uint index) {
  return value + (index >> 31);
}

// One head of the cache.
struct PackedHead {
  const device uchar* keys;
  const device uchar* values;
  const device float* scales;
};

INLINE ulong offset_of_split(ulong row, uint split, uint size, constant AttentionParams& params) {
  return (row * uint(params.splits) + split) * (size + SPLIT_EXTRAS);
}
