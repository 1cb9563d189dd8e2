// An elementwise expression as a type, such as Mul<Load<0, half>, Real<0>>. Each part has a Value,
// float or long, and computes it `at` a position. _ops/expression.py defines the language, and has
// already cast each operand to the kind that its word takes.
#include "gate.h"
#include "softplus.h"

constant constexpr uint MOST_DIMENSIONS = 4;
constant constexpr uint MOST_INPUTS = 8;
constant constexpr uint MOST_LITERALS = 32;

// Dimensions run from the innermost on, and strides are in elements.
struct OperandLayout {
  long strides[MOST_DIMENSIONS];
  long term_stride;  // along the dimension that is reduced
  long rows;         // along the one that Take selects from
  long row_stride;
};

struct ElementwiseParams {
  long count;
  long terms;
  long sizes[MOST_DIMENSIONS];
  OperandLayout out;
  OperandLayout inputs[MOST_INPUTS];
  long literals[MOST_LITERALS];
};

struct Position {
  const device uchar* inputs[MOST_INPUTS];
  uint place[MOST_DIMENSIONS];
  uint term;
};

// A call that was left in would put the position and the parameters on the stack.
#define AT_POSITION                                                           \
  __attribute__((always_inline)) static Value at(const thread Position& here, \
                                                 constant ElementwiseParams& params)

INLINE ulong offset_at(const thread Position& here, constant OperandLayout& layout) {
  ulong offset = 0;
  UNROLL for (uint dim = 0; dim < MOST_DIMENSIONS; ++dim) {
    offset += here.place[dim] * ulong(layout.strides[dim]);
  }
  return offset + here.term * ulong(layout.term_stride);
}

// How a dtype is made from a value, and what it is held as. A bool is a uchar.
template <typename T>
struct Dtype {
  using Value = float;
  INLINE static T from(float value) { return static_cast<T>(value); }
  INLINE static T from(long value) { return static_cast<T>(float(value)); }
  INLINE static float missing() { return NAN; }
};

template <>
struct Dtype<long> {
  using Value = long;
  INLINE static long from(float value) {
    return long(fabs(value) < 9223372036854775808.0f ? value : 0.0f);
  }
  INLINE static long from(long value) { return value; }
  INLINE static long missing() { return 0; }
};

template <>
struct Dtype<int> {
  using Value = long;
  INLINE static int from(float value) { return int(Dtype<long>::from(value)); }
  INLINE static int from(long value) { return int(value); }
  INLINE static long missing() { return 0; }
};

template <>
struct Dtype<uchar> {
  using Value = long;
  INLINE static uchar from(float value) { return uchar(value != 0.0f); }
  INLINE static uchar from(long value) { return uchar(value != 0); }
  INLINE static long missing() { return 0; }
};

template <uint INPUT, typename T>
struct Load {
  using Value = typename Dtype<T>::Value;
  AT_POSITION {
    const device T* values = (const device T*)here.inputs[INPUT];
    return Value(values[offset_at(here, params.inputs[INPUT])]);
  }
};

template <uint INPUT, typename T, typename Row>
struct Take {
  using Value = typename Dtype<T>::Value;
  AT_POSITION {
    constant OperandLayout& layout = params.inputs[INPUT];
    const ulong row = ulong(Row::at(here, params));
    const bool is_known = row < ulong(layout.rows);
    // A bad index reads the first row, since a branch would hold later loads back.
    const ulong start = is_known ? row * ulong(layout.row_stride) : ulong(0);
    const device T* values = (const device T*)here.inputs[INPUT];
    const Value found = Value(values[start + offset_at(here, layout)]);
    return is_known ? found : Dtype<T>::missing();
  }
};

template <uint LITERAL>
struct Real {
  using Value = float;
  AT_POSITION { return float_param(params.literals[LITERAL]); }
};

template <uint LITERAL>
struct Integer {
  using Value = long;
  AT_POSITION { return params.literals[LITERAL]; }
};

template <typename T, typename A>
struct Cast {
  using Value = typename Dtype<T>::Value;
  AT_POSITION { return Value(Dtype<T>::from(A::at(here, params))); }
};

template <typename Condition, typename A, typename B>
struct Where {
  using Value = typename A::Value;
  AT_POSITION {
    const long condition = Condition::at(here, params);
    const Value a = A::at(here, params), b = B::at(here, params);
    return condition != 0 ? a : b;
  }
};

// Integers are added and multiplied as unsigned ones, which wrap round.
INLINE ulong wrapping(long value) {
  return ulong(value);
}

INLINE float wrapping(float value) {
  return value;
}

INLINE long magnitude(long value) {
  return value < 0 ? long(-ulong(value)) : value;
}

INLINE float magnitude(float value) {
  return fabs(value);
}

struct SumOf {
  template <typename T>
  INLINE static T two(T a, T b) {
    return T(wrapping(a) + wrapping(b));
  }
};

struct MaxOf {
  // Metal's own would drop a NaN.
  template <typename T>
  INLINE static T two(T a, T b) {
    return a > b || a != a ? a : b;
  }
};

#define UNARY_WORD(Name, Result, formula)              \
  template <typename A>                                \
  struct Name {                                        \
    using Value = Result;                              \
    AT_POSITION {                                      \
      const typename A::Value a = A::at(here, params); \
      return Value(formula);                           \
    }                                                  \
  }

#define BINARY_WORD(Name, Result, formula)                                      \
  template <typename A, typename B>                                             \
  struct Name {                                                                 \
    using Value = Result;                                                       \
    AT_POSITION {                                                               \
      const typename A::Value a = A::at(here, params), b = B::at(here, params); \
      return Value(formula);                                                    \
    }                                                                           \
  }

UNARY_WORD(Neg, typename A::Value, -wrapping(a));
UNARY_WORD(Abs, typename A::Value, magnitude(a));
UNARY_WORD(Not, long, a == 0);
UNARY_WORD(Exp, float, exp(a));
UNARY_WORD(Log, float, precise::log(a));
UNARY_WORD(Log1p, float, log_one_plus(a));
UNARY_WORD(Sqrt, float, sqrt(a));
UNARY_WORD(Rsqrt, float, rsqrt(a));
UNARY_WORD(Sin, float, precise::sin(a));
UNARY_WORD(Cos, float, precise::cos(a));
UNARY_WORD(Tanh, float, precise::tanh(a));
UNARY_WORD(Sigmoid, float, logistic(a));
UNARY_WORD(Silu, float, SiluGate::apply(a, 1.0f));
UNARY_WORD(Gelu, float, GeluGate::apply(a, 1.0f));
UNARY_WORD(GeluTanh, float, GeluTanhGate::apply(a, 1.0f));
UNARY_WORD(Softplus, float, softplus(a));
UNARY_WORD(Floor, float, floor(a));

BINARY_WORD(Add, typename A::Value, SumOf::two(a, b));
BINARY_WORD(Sub, typename A::Value, wrapping(a) - wrapping(b));
BINARY_WORD(Mul, typename A::Value, wrapping(a) * wrapping(b));
BINARY_WORD(Min, typename A::Value, a < b || a != a ? a : b);
BINARY_WORD(Max, typename A::Value, MaxOf::two(a, b));
BINARY_WORD(Div, float, a / b);
BINARY_WORD(Pow, float, precise::pow(a, b));
BINARY_WORD(Eq, long, a == b);
BINARY_WORD(Ne, long, a != b);
BINARY_WORD(Lt, long, a < b);
BINARY_WORD(Le, long, a <= b);
BINARY_WORD(Gt, long, a > b);
BINARY_WORD(Ge, long, a >= b);
BINARY_WORD(And, long, a != 0 && b != 0);
BINARY_WORD(Or, long, a != 0 || b != 0);
