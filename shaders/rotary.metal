// Rotary position embedding of x[batch, heads, tokens, width]. Each of the first `turned` values
// pairs with the one half that count away. A simdgroup takes a row.
#include "strided_rows.h"

struct RotaryParams {
  StridedRows x;
  long turned;
  long angles_stride;  // from one sequence's cosines and sines to the next's
};

template <typename T, uint SIMDGROUPS>
kernel void rotary(const device T* x [[buffer(0)]],
                   const device T* cosines [[buffer(1)]],
                   const device T* sines [[buffer(2)]],
                   device T* y [[buffer(3)]],
                   constant RotaryParams& params [[buffer(4)]],
                   uint tile [[threadgroup_position_in_grid]],
                   uint simdgroup [[simdgroup_index_in_threadgroup]],
                   uint lane [[thread_index_in_simdgroup]]) {
  const uint row = tile * SIMDGROUPS + simdgroup;
  if (row >= uint(params.x.count)) return;
  const uint width = uint(params.x.width);
  const uint turned = uint(params.turned);
  const uint tokens = uint(params.x.inner_size);
  const uint sequence = row / tokens / uint(params.x.middle_size);
  const ulong angles = sequence * ulong(params.angles_stride) + row % tokens * ulong(turned);
  const device T* values = x + offset_of_row(row, params.x);
  for (uint i = lane; i < width; i += LANES) {
    float value = float(values[i]);
    if (i < turned) {
      const float partner =
          i < turned / 2 ? -float(values[i + turned / 2]) : float(values[i - turned / 2]);
      value = fma(value, float(cosines[angles + i]), partner * float(sines[angles + i]));
    }
    y[row * ulong(width) + i] = static_cast<T>(value);
  }
}
