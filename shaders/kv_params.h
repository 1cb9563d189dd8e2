// Attention over the packed cache takes three launches. kv_queries rotates the queries, kv_attend
// attends to one split of the sequence, and kv_merge joins the splits and rotates back.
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

// After a rotated query's coordinates come its score against the mean key, their sum, the largest
// of their magnitudes, and padding.
enum : uint { QUERY_MEAN_SCORE, QUERY_SUM, QUERY_LARGEST, QUERY_EXTRAS = 4 };
// After a split's weighted values come its largest score, and the sum of its weights.
constant constexpr uint SPLIT_EXTRAS = 2;
// Below any score, but finite, so that a split which sees nothing has weights of zero.
constant constexpr float NO_SCORE = -3e38f;

// Whether the cache lacks a position that some query needs.
INLINE bool is_lost(long length, constant AttentionParams& params) {
  const long first = length - params.queries.inner_size;
  const long oldest = params.window != 0 && first >= params.window ? first + 1 - params.window : 0;
  return first < 0 || length - oldest > params.capacity;
}
