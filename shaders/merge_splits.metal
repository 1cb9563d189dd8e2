// Adds up the shares of a split-K product in a fixed order, so every run gives the same bits.
#include "common.h"

struct MergeParams {
  long count;
  long splits;
};

template <typename T>
kernel void merge_splits(const device float* shares [[buffer(0)]],
                         device T* y [[buffer(1)]],
                         constant MergeParams& params [[buffer(2)]],
                         uint index [[thread_position_in_grid]]) {
  if (long(index) >= params.count) return;
  float sum = 0.0f;
  for (long split = 0; split < params.splits; ++split) sum += shares[split * params.count + index];
  y[index] = static_cast<T>(sum);
}
