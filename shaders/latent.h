// Attention over a cache of latents, in three launches. latent_absorb takes each query into the
// latents' space and caches the tokens, latent_attend attends to one split of the sequence, and
// latent_expand joins the splits and makes a head's values of their weighted latents.
#include "run.h"
#include "share.h"
#include "softmax.h"
#include "strided_rows.h"

// Tokens are numbered through the whole batch, and queries by token and then by head.
struct LatentParams {
  StridedRows queries;
  StridedRows rotary_queries;
  StridedRows latents;
  StridedRows rotary_keys;
  StridedRows cosines;
  StridedRows sines;
  long heads;
  long tokens;  // of each sequence
  long value_size;
  long weight_stride;  // in bytes
  long capacity;
  long positions;  // in a row of `keep`
  long splits;
  long least_share;
  long scale;
  long eps;
  long has_norm;
  long norm_one_plus;
  long is_rotated;
  long parts_pairs;
  long skips_padding;  // whether all of it comes before a sequence's first position
};

// How many positions a token sees, its own among them. None if the tokens do not all fit.
INLINE uint seen_by(uint token, long length, constant LatentParams& params) {
  const long room = min(params.capacity, params.positions) - params.tokens;
  return length >= 0 && length <= room ? uint(length) + token % uint(params.tokens) + 1 : 0;
}

// Where the splits of those begin. The whole simdgroup must call this.
INLINE uint first_seen(
    const device uchar* keep, uint token, uint seen, uint lane, constant LatentParams& params) {
  const Kept row = {keep + token / uint(params.tokens) * ulong(params.positions)};
  return params.skips_padding != 0 ? after_padding(row, 0, seen, lane) : 0;
}

// Each split has this many of them, until none are left.
INLINE uint share_of(uint seen, constant LatentParams& params) {
  return max(uint(params.least_share), divide_up(seen, uint(params.splits)));
}

// The slot of the caches at which a token's sequence starts.
INLINE ulong first_slot_of(uint token, constant LatentParams& params) {
  return token / uint(params.tokens) * ulong(params.capacity);
}

// In floats. A query's splits are neighbours.
INLINE ulong offset_of_split(uint query, uint split, constant LatentParams& params) {
  return (query * ulong(params.splits) + split) * (uint(params.latents.width) + SPLIT_EXTRAS);
}

// In bytes. A head's rows make its key, and then its value.
INLINE ulong offset_of_weights(uint query, uint row, constant LatentParams& params) {
  const uint rows = uint(params.queries.width + params.value_size);
  return (query % uint(params.heads) * rows + row) * ulong(params.weight_stride);
}
