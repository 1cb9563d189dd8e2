// What the kernels share that attend for a tile of queries, on the matrix units.
#include "common.h"

// The queries of a key head are numbered by token, and then by head.
struct QueryTile {
  uint first;
  uint count;
  uint group;
  uint tokens;
  uint first_head;
};

// Spare places repeat the last query.
INLINE uint token_in(QueryTile tile, uint place) {
  return (tile.first + min(place, tile.count - 1)) / tile.group;
}

INLINE uint head_in(QueryTile tile, uint place) {
  return tile.first_head + (tile.first + min(place, tile.count - 1)) % tile.group;
}
