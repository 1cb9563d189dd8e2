// How many of a call's tokens enter a recurrent state.
#include "common.h"

struct Counted {
  uint tokens;
  bool fits;
};

// A count that does not fit leaves the state as it is.
INLINE Counted counted_of(const device long* count, long has_count, uint tokens) {
  const long given = has_count != 0 ? count[0] : long(tokens);
  const bool fits = given >= 0 && given <= long(tokens);
  return {fits ? uint(given) : 0, fits};
}
