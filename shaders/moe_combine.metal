// Adds up each token's weighted results in the order of its entries, so every run gives the same
// bits.
#include "common.h"

struct CombineParams {
  long tokens;
  long first_token;  // the chunk's; `results` holds that chunk alone
  long top_k;
  long experts;
  long width;
};

template <typename T, typename Id, typename Weight>
kernel void moe_combine(const device T* results [[buffer(0)]],
                        const device Id* ids [[buffer(1)]],
                        const device Weight* weights [[buffer(2)]],
                        device T* y [[buffer(3)]],
                        constant CombineParams& params [[buffer(4)]],
                        uint index [[thread_position_in_grid]]) {
  const uint width = uint(params.width);
  const uint top_k = uint(params.top_k);
  const uint token = index / width;
  if (token >= uint(params.tokens)) return;
  const long first_entry = (params.first_token + token) * top_k;
  const device T* column = results + ulong(token) * top_k * width + index % width;
  float sum = 0.0f;
  for (uint j = 0; j < top_k; ++j) {
    // A dropped entry's result may be anything. Loading it anyway keeps the loads independent.
    const float term = float(weights[first_entry + j]) * float(column[ulong(j) * width]);
    const long id = long(ids[first_entry + j]);
    sum += id >= 0 && id < params.experts ? term : 0.0f;
  }
  y[params.first_token * width + index] = static_cast<T>(sum);
}
