// Error feedback: as each value is rounded, those still to come move to make up for its error.
#pragma once

#include "lanes.h"

namespace metalq::encoders {

// The most columns that are rounded in one call. Python carries the errors on to the next span.
constexpr int kMostColumns = 256;
// The columns of a super-block take their turns in runs of this many.
constexpr int kTurn = 32;

// A span of one row in each lane, in the order in which its columns are rounded.
struct Feedback {
  int size;
  // [size, size]: the share of each column's error that every later column takes on.
  const float* shares;
  // Where each run of kTurn columns belongs in its super-block.
  const int32_t* places;
  Floats values[kMostColumns];

  // `value` is one of `values`, and becomes `decoded`.
  void settle(const Floats* value, Floats decoded) {
    const int column = value - values, end = size;
    const float* row = shares + column * end;
    const Floats error = decoded - values[column];
    values[column] = decoded;
    for (int i = column + 1; i < end; ++i) {
      values[i] = multiply_add(splat(row[i]), error, values[i]);
    }
  }
};

}  // namespace metalq::encoders
