// What every way of multiplying tiles shares. A threadgroup sums TOKENS x ROWS outputs, DEPTH
// values of K a step, and each of its simdgroups SIMD_TOKENS x SIMD_ROWS of them. Where the
// product allows, SHARERS sets of SIMDGROUPS split K between them, and the first set gets the sums.
//
// A TiledProduct has:
//
//   enum { STAGING_WORDS };   the threadgroup memory that it needs
//   using Sums = ...;
//   static void multiply(thread Sums&, const thread Places&, Stretch, staging, simdgroup, lane);
//   static const threadgroup float* strip(thread Sums&, uint index, staging, simdgroup, lane);
//       The simdgroup's sums for the eight tokens from 8 * index, STRIP_STRIDE floats to a token.
//
// A kernel's Places say where the tile's operands are. Past an edge they give the last row or token
// again, which keeps branches out of the loop.
//
//   static PackedRow<WIDE> row(const thread Places&, uint row);
//   static const device T* token(const thread Places&, uint token);
//   static WeightColumns<WIDE> columns(const thread Places&);   for a transposed product
//   uint tokens;   how many of the tile's are real
//   enum { IS_STRIDED };   whether its tokens lie evenly, in which case
//   static uint stride(const thread Places&);
#include "decoder.h"
#include "half_codes.h"

template <typename Decoder,
          typename Activation,
          bool IS_WIDE,
          typename Operand,
          uint TILE_TOKENS,
          uint TILE_ROWS,
          uint TILE_DEPTH,
          uint OWN_TOKENS,
          uint OWN_ROWS,
          uint K_SHARERS>
struct TileShape {
  using Format = Decoder;
  using T = Activation;
  using Element = Operand;
  enum : uint {
    WIDE = IS_WIDE,
    TOKENS = TILE_TOKENS,
    ROWS = TILE_ROWS,
    DEPTH = TILE_DEPTH,
    SIMD_TOKENS = OWN_TOKENS,
    SIMD_ROWS = OWN_ROWS,
    SIMDGROUPS = (TILE_TOKENS / OWN_TOKENS) * (TILE_ROWS / OWN_ROWS),
    SHARERS = K_SHARERS,
    THREADS = SIMDGROUPS * K_SHARERS * LANES,
    STEP_GROUPS = TILE_DEPTH / GROUP_VALUES,
  };

  // Where a simdgroup's outputs start in the tile.
  INLINE static uint first_token(uint simdgroup) {
    return simdgroup / (ROWS / SIMD_ROWS) * SIMD_TOKENS;
  }
  INLINE static uint first_row(uint simdgroup) {
    return simdgroup % (ROWS / SIMD_ROWS) * SIMD_ROWS;
  }
};

// The columns of a matrix from `first_group` on. They are the Places of its rows from `first_row`.
template <bool WIDE>
struct WeightColumns {
  PackedRow<WIDE> top;
  ulong stride;
  uint rows;
  uint first_group;
  uint first_row;

  INLINE static PackedRow<WIDE> row(const thread WeightColumns& at, uint row) {
    PackedRow<WIDE> found = at.top;
    found.bytes += min(at.first_row + row, at.rows - 1) * at.stride;
    return found;
  }
};

// The groups of K to sum over. Only the first `live` tokens, a multiple of LIVE_STEP, need sums.
struct Stretch {
  uint first_group;
  uint end_group;
  uint live;
};

template <typename Units, typename Shape>
struct TiledProduct;
