// Adds up the shares of a split-K product in a fixed order, so every run gives the same bits.
#include "linear_params.h"

template <typename T, typename Finish>
kernel void merge_splits(const device float* shares [[buffer(0)]],
                         const device T* other [[buffer(1)]],
                         device T* y [[buffer(2)]],
                         constant LinearParams& params [[buffer(3)]],
                         uint index [[thread_position_in_grid]]) {
  const long count = params.tokens * params.weight.rows;
  if (long(index) >= count) return;
  float sum = 0.0f;
  for (long split = 0; split < params.splits; ++split) sum += shares[split * count + index];
  const uint rows = uint(params.weight.rows);
  write_sum<Finish>(sum, other, y, index / rows, index % rows, params);
}
