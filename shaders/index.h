// An index as the sum of a lane's own start and a step that is known when compiling. Kept apart,
// they show the compiler which runs of a slice read the same bytes, and that the others are a
// constant distance away. It does not work either out from their sum.
#include "common.h"

struct Index {
  uint start;
  uint step;
};

INLINE uint whole(Index index) {
  return index.start + index.step;
}

INLINE Index operator+(Index a, Index b) {
  return {a.start + b.start, a.step + b.step};
}

INLINE Index operator+(uint a, Index b) {
  return {b.start, a + b.step};
}

INLINE Index operator*(uint a, Index b) {
  return {a * b.start, a * b.step};
}

// Only by a power of two, and only for an index whose two parts share no bit.
INLINE Index operator/(Index a, uint b) {
  return {a.start / b, a.step / b};
}

INLINE Index operator%(Index a, uint b) {
  return {a.start % b, a.step % b};
}
