// One token's attention over a float cache. float_attend attends to one split of the sequence. If
// there are several, float_merge joins them.
#include "common.h"

// In values.
struct HeadStrides {
  long sequence;
  long head;
};

struct FloatAttentionParams {
  long batch;
  long key_heads;
  long group;  // the query heads to each key head
  long key_size;
  long value_size;
  long capacity;
  long positions;  // in a row of `keep`
  long window;
  long splits;
  HeadStrides queries;
  HeadStrides keys;
  HeadStrides values;
  long turned;
  long angles_stride;  // from one sequence's cosines and sines to the next's
  long scale;
  long softcap;
  long eps;
  long norm_one_plus;
  long has_sinks;
  long has_token;
  long has_query_norm;
  long has_key_norm;
};

// After a split's weighted values come its largest score, the sum of its weights, and padding.
enum : uint { SPLIT_LARGEST, SPLIT_TOTAL, SPLIT_EXTRAS = RUN_VALUES };
// Below any score, but finite, so that a split which sees nothing has weights of zero.
constant constexpr float NO_SCORE = -3e38f;

// A query that sees nothing gives zeros.
inline float inverse_of_total(float total) {
  return total == 0.0f ? 0.0f : 1.0f / total;
}
