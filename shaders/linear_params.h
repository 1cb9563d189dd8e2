// y[tokens, rows] = x[tokens, width] * weight[rows, width]^T + bias[rows], with y contiguous.
#include "common.h"

// Parameters are 64-bit because that is how torch.mps.compile_shader passes integers.
struct LinearParams {
  long tokens;
  long rows;
  long width;
  long x_stride;       // in values
  long weight_stride;  // in bytes
  long has_bias;
  long splits;  // shares of K, each summed by its own threadgroups
};

template <typename T>
inline float bias_at(const device T* bias, uint row, constant LinearParams& params) {
  return params.has_bias != 0 ? float(bias[row]) : 0.0f;
}
