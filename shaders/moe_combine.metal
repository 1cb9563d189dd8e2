// Adds up each token's weighted results in the order of its entries, so every run gives the same
// bits. With RESIDUAL, y = residual + scale * sum, rounded after each operation as it is when
// streamed experts leave those to another kernel.
#include "common.h"

struct CombineParams {
  long tokens;
  long first_token;  // the chunk's; `results` holds that chunk alone
  long top_k;
  long experts;
  long width;
  long scale;
};

template <typename T, typename Id, typename Weight, bool RESIDUAL>
kernel void moe_combine(const device T* results [[buffer(0)]],
                        const device Id* ids [[buffer(1)]],
                        const device Weight* weights [[buffer(2)]],
                        device T* y [[buffer(3)]],
                        const device T* residual [[buffer(4)]],
                        constant CombineParams& params [[buffer(5)]],
                        uint index [[thread_position_in_grid]]) {
  // A residual comes only when decoding, where each trip to memory counts and spare loads do not.
  constexpr uint AT_ONCE = RESIDUAL ? 8 : 1;
  const uint width = uint(params.width);
  const uint top_k = uint(params.top_k);
  const uint token = index / width;
  if (token >= uint(params.tokens)) return;
  const long first_entry = (params.first_token + token) * top_k;
  const device T* column = results + ulong(token) * top_k * width + index % width;
  const long place = params.first_token * width + index;
  const float base = RESIDUAL ? float(residual[place]) : 0.0f;
  float sum = 0.0f;
  for (uint first = 0; first < top_k; first += AT_ONCE) {
    UNROLL for (uint i = 0; i < AT_ONCE; ++i) {
      const uint j = min(first + i, top_k - 1);
      // A dropped entry's result may be anything. Loading it anyway keeps the loads independent.
      const float term = float(weights[first_entry + j]) * float(column[ulong(j) * width]);
      const long id = long(ids[first_entry + j]);
      sum += id >= 0 && id < params.experts && j == first + i ? term : 0.0f;
    }
  }
  const T result = static_cast<T>(sum);
  const T term = static_cast<T>(float_param(params.scale) * float(result));
  y[place] = RESIDUAL ? static_cast<T>(base + float(term)) : result;
}
