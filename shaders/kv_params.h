// Attention over the packed cache. For a few tokens, kv_attend rotates the queries and attends to
// one split of the sequence. For more, kv_queries rotates them and kv_attend_tile attends. Then
// kv_merge joins the splits and rotates back.
#include "share.h"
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
  long skips_padding;  // whether all of it comes before a sequence's first position
};

// After a rotated query's coordinates come its score against the mean key, and padding.
constant constexpr uint QUERY_EXTRAS = RUN_VALUES;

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

// One head of the cache.
struct PackedHead {
  const device uchar* keys;
  const device uchar* values;
  const device float* scales;
};

INLINE ulong offset_of_split(ulong row, uint split, uint size, constant AttentionParams& params) {
  return (row * uint(params.splits) + split) * (size + SPLIT_EXTRAS);
}
