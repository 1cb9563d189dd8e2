// Several matrices that multiply the same x, after a norm or none.
#include "linear_params.h"
#include "mat_vec.h"

struct JointParams {
  long tokens;
  long width;
  long x_stride;  // in values
  long eps;
  MatrixParams first;
  MatrixParams second;
  MatrixParams third;
  MatrixParams fourth;
};

template <typename Norm>
INLINE float normalised(OutputSum sum, constant JointParams& params) {
  return sum.product * Norm::scale(sum.squares, uint(params.width), float_param(params.eps));
}
