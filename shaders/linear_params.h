// y[tokens, rows] = finish(x[tokens, width] * weight[rows, width]^T + bias[rows], other[tokens,
// rows])
#include "gate.h"

// Parameters are 64-bit because that is how torch.mps.compile_shader passes integers.
struct MatrixParams {
  long rows;
  long stride;  // in bytes
  long has_bias;
};

struct LinearParams {
  long tokens;
  long width;
  long x_stride;  // in values, as are y's and other's
  MatrixParams weight;
  long splits;  // shares of K, each summed by its own threadgroups
  long y_stride;
  long other_stride;
  long scale;
};

template <typename T>
INLINE float bias_at(const device T* bias, uint row, long has_bias) {
  return has_bias != 0 ? float(bias[row]) : 0.0f;
}

// The ways to finish a sum.
struct KeepSum {
  enum : uint { READS_OTHER = 0 };
  INLINE static float apply(float sum, float, float) { return sum; }
};

struct AddResidual {
  enum : uint { READS_OTHER = 1 };
  INLINE static float apply(float sum, float residual, float scale) {
    return fma(sum, scale, residual);
  }
};

template <typename Gate>
struct GateSum {
  enum : uint { READS_OTHER = 1 };
  INLINE static float apply(float sum, float gate, float) { return Gate::apply(gate, sum); }
};

template <typename Gate>
struct GateOther {
  enum : uint { READS_OTHER = 1 };
  INLINE static float apply(float sum, float other, float) { return Gate::apply(sum, other); }
};

template <typename Finish, typename T, typename Out>
INLINE void write_sum(float sum,
                      const device T* other,
                      device Out* y,
                      uint token,
                      uint row,
                      constant LinearParams& params) {
  const float beside =
      Finish::READS_OTHER ? float(other[token * ulong(params.other_stride) + row]) : 0.0f;
  y[token * ulong(params.y_stride) + row] =
      static_cast<Out>(Finish::apply(sum, beside, float_param(params.scale)));
}
