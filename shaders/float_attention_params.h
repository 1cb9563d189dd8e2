// Attention over a float cache. For one token, float_attend attends to one split of the sequence.
// For more, float_embed stores the keys and values and prepares the queries, and float_attend_tile
// attends. If there are several splits, float_merge joins them.
#include "run.h"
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
  long token;
};

INLINE ulong offset_of_head(constant HeadStrides& strides, uint sequence, uint head) {
  return sequence * ulong(uint(strides.sequence)) + head * ulong(uint(strides.head));
}

struct FloatAttentionParams {
  Divisor key_heads;
  Divisor tiles;  // the threadgroups among which a key head's queries are divided
  Divisor splits;
  Divisor value_runs;
  long merge_bits;  // 2^this lanes share the splits of a run
  long tokens;
  long rows;           // the queries of the whole batch
  long embedded_rows;  // with the keys and values
  long group;          // the query heads to each key head
  long key_size;
  long value_size;
  long capacity;
  long positions;  // in a row of `keep`
  long window;
  long longest;  // the greatest length that leaves room for the tokens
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
  long unsplit;        // the most positions that one token does not split
  long skips_padding;  // whether all of it comes before a sequence's first position
};

INLINE bool is_room_at(long length, constant FloatAttentionParams& params) {
  return length >= 0 && length <= params.longest;
}

INLINE uint slot_of(uint position, constant FloatAttentionParams& params) {
  const uint capacity = uint(params.capacity);
  return position < capacity ? position : position % capacity;
}

INLINE uint oldest_seen_from(uint position, constant FloatAttentionParams& params) {
  const uint window = uint(params.window);
  return window != 0 && position >= window ? position + 1 - window : 0;
}

// Counted in bytes, a slot's address is one multiply-add from the lane's own start.
template <typename T>
INLINE Run<T> run_of_slot(const device T* head, uint slot, uint column, uint size) {
  const device uchar* start =
      reinterpret_cast<const device uchar*>(head + min(column, size - RUN_VALUES));
  const ulong offset = slot * ulong(size * uint(sizeof(T)));
  return read_run<true>(reinterpret_cast<const device T*>(start + offset), 0, size);
}
