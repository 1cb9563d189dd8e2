// Dense rows, laid out in three dimensions by any strides.
#include "common.h"

struct StridedRows {
  long count;
  long width;
  long middle_size;
  long inner_size;
  long outer_stride;  // in values
  long middle_stride;
  long inner_stride;
};

INLINE ulong offset_of_row(uint row, constant StridedRows& rows) {
  const uint above = row / uint(rows.inner_size);
  return above / uint(rows.middle_size) * ulong(rows.outer_stride) +
         above % uint(rows.middle_size) * ulong(rows.middle_stride) +
         row % uint(rows.inner_size) * ulong(rows.inner_stride);
}
