// Computes an expression for each element of a strided output. A thread takes an element, and all
// the terms that are reduced into it.
#include "expression.h"

struct Single {
  template <typename Expression>
  __attribute__((always_inline)) static typename Expression::Value of(
      thread Position& here, constant ElementwiseParams& params) {
    return Expression::at(here, params);
  }
};

// Computes AT_ONCE terms before it combines them, in order, so that their loads overlap.
template <typename Combine, uint AT_ONCE>
struct Reduced {
  template <typename Expression>
  __attribute__((always_inline)) static typename Expression::Value of(
      thread Position& here, constant ElementwiseParams& params) {
    using Value = typename Expression::Value;
    const uint count = uint(params.terms);
    Value result = 0;
    for (uint first = 0; first < count; first += AT_ONCE) {
      Value terms[AT_ONCE];
      UNROLL for (uint i = 0; i < AT_ONCE; ++i) {
        here.term = min(first + i, count - 1);
        terms[i] = Expression::at(here, params);
      }
      result = first == 0 ? terms[0] : Combine::two(result, terms[0]);
      UNROLL for (uint i = 1; i < AT_ONCE; ++i) {
        result = first + i < count ? Combine::two(result, terms[i]) : result;
      }
    }
    return result;
  }
};

template <typename T, typename Reduction, typename Expression>
kernel void elementwise(device T* out [[buffer(0)]],
                        const device uchar* x0 [[buffer(1)]],
                        const device uchar* x1 [[buffer(2)]],
                        const device uchar* x2 [[buffer(3)]],
                        const device uchar* x3 [[buffer(4)]],
                        const device uchar* x4 [[buffer(5)]],
                        const device uchar* x5 [[buffer(6)]],
                        const device uchar* x6 [[buffer(7)]],
                        const device uchar* x7 [[buffer(8)]],
                        constant ElementwiseParams& params [[buffer(9)]],
                        uint element [[thread_position_in_grid]]) {
  if (element >= uint(params.count)) return;
  Position here = {{x0, x1, x2, x3, x4, x5, x6, x7}, {0, 0, 0, 0}, 0};
  uint rest = element;
  UNROLL for (uint dim = 0; dim + 1 < MOST_DIMENSIONS; ++dim) {
    const uint size = uint(params.sizes[dim]);
    // A division is slow, and most outputs have fewer dimensions.
    const uint above = rest < size ? 0 : rest / size;
    here.place[dim] = rest - above * size;
    rest = above;
  }
  here.place[MOST_DIMENSIONS - 1] = rest;
  const ulong offset = offset_at(here, params.out);
  out[offset] = Dtype<T>::from(Reduction::template of<Expression>(here, params));
}
