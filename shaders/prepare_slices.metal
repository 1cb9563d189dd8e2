// Prepares some tokens' slices for a PreparedProduct, once for all the rows of a matrix.
#include "mat_vec.h"

struct PrepareParams {
  long width;
  long x_stride;  // in values, as is the next
  long out_stride;
  long groups;  // for each token
};

// The mat-vec shares K among SHARERS simdgroups. The format must not need its codebook for this.
template <typename Product, typename Norm, typename T, uint SHARERS>
kernel void prepare_slices(const device T* x [[buffer(0)]],
                           const device uchar* weight [[buffer(1)]],
                           const device T* norm_weight [[buffer(2)]],
                           device T* out [[buffer(3)]],
                           constant PrepareParams& params [[buffer(4)]],
                           uint tile [[threadgroup_position_in_grid]],
                           uint lane [[thread_index_in_simdgroup]]) {
  const uint groups = uint(params.groups), token = tile / groups;
  Operands<T, true, 1, 1> in;
  in.rows[0] = {weight, uint(params.width)};
  in.tokens[0] = x + token * ulong(params.x_stride);
  in.norm_weight = norm_weight;
  const uint slices = Product::slices(uint(params.width));
  for (uint slice = tile % groups * LANES + lane; slice < slices; slice += groups * LANES) {
    typename Product::template Record<T> record = {};
    // The squares are summed as by the mat-vec's lane, which has taken other slices before.
    const uint first = Norm::ON ? slice % (SHARERS * LANES) : slice;
    for (uint own = first; own <= slice; own += SHARERS * LANES) {
      record.slice.activations =
          Product::Plain::template prepare<Norm>(in, 0, own, record.slice.squares);
    }
    Product::store(record, out + token * ulong(params.out_stride), slice);
  }
}
