// One token's attention over a float cache. float_attend attends to one split of the sequence. If
// there are several, float_merge joins them.
#include "softmax.h"

// A division takes dozens of instructions, which every load would wait for.
struct Divisor {
  long value;
  long inverse;  // 2^32 / value, rounded up
};

// Never too small, and exact while `count` times the divisor is below 2^32.
INLINE uint quotient(uint count, constant Divisor& divisor) {
  return uint(count * ulong(divisor.inverse) >> 32);
}

// In values, and below 2^32.
struct HeadStrides {
  long sequence;
  long head;
};

struct FloatAttentionParams {
  Divisor key_heads;
  Divisor tiles;  // the threadgroups among which a key head's queries are divided
  Divisor splits;
  Divisor value_runs;
  long rows;   // the queries of the whole batch
  long group;  // the query heads to each key head
  long key_size;
  long value_size;
  long capacity;
  long positions;  // in a row of `keep`
  long window;
  HeadStrides queries;
  HeadStrides keys;
  HeadStrides values;
  long turned;
  long angles_stride;  // from one sequence's cosines and sines to the next's
  long scale;
  long softcap;
  long eps;
  long inverse_key_size;
  long inverse_value_size;
  long norm_one_plus;
  long has_sinks;
  long has_token;
  long has_query_norm;
  long has_key_norm;
  long has_value_norm;
};
