// An elementwise expression as steps on a stack of blocks. _ops/expression.py defines the language.
#pragma once

#include <charconv>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "cache/lane_math.h"

namespace metalq::expression {

constexpr int kMostWords = 48;
// The leaves of an expression whose other words all take three values.
constexpr int kDeepest = 2 * kMostWords / 3;
constexpr int kBlockValues = 128;

// One value of the stack, for a block of elements. Its kind says which half is in use.
struct alignas(64) Slot {
  float floats[kBlockValues];
  int64_t integers[kBlockValues];

  template <class T>
  T* as() {
    if constexpr (std::is_same_v<T, float>) {
      return floats;
    } else {
      return integers;
    }
  }
};

// Reads its operands from `slots` on, and leaves its result in the first.
using Function = void (*)(Slot* slots, int count);

template <class In, class Out, Out (*formula)(In)>
void unary(Slot* slots, int count) {
  for (int i = 0; i < count; ++i) slots->as<Out>()[i] = formula(slots->as<In>()[i]);
}

template <class In, class Out, Out (*formula)(In, In)>
void binary(Slot* slots, int count) {
  for (int i = 0; i < count; ++i) {
    slots->as<Out>()[i] = formula(slots[0].as<In>()[i], slots[1].as<In>()[i]);
  }
}

template <Floats (*formula)(Floats)>
void by_vector(Slot* slots, int count) {
  constexpr FloatType kType = FloatType::kFloat32;
  for_each_vector(count, [&](int64_t i, int lanes) {
    simd::store(slots->floats + i, formula(load_floats(slots->floats + i, kType, lanes)));
  });
}

template <class T>
void where(Slot* slots, int count) {
  for (int i = 0; i < count; ++i) {
    const T if_true = slots[1].as<T>()[i], if_false = slots[2].as<T>()[i];
    slots->as<T>()[i] = slots->integers[i] ? if_true : if_false;
  }
}

// Integers wrap round.
template <class T, template <class> class Operation>
T arithmetic(T a, T b) {
  using Wrapping = std::conditional_t<std::is_same_v<T, float>, float, uint64_t>;
  return T(Operation<Wrapping>()(a, b));
}

template <class T, template <class> class Relation>
int64_t holds(T a, T b) {
  return Relation<T>()(a, b);
}

// Passes a NaN on.
template <class T, template <class> class Relation>
T extreme(T a, T b) {
  return Relation<T>()(a, b) || a != a ? a : b;
}

template <class T>
int64_t truth(T a) {
  return a != 0;
}

// clang-format off
inline float to_float(int64_t a) { return float(a); }
inline int64_t truncated(float a) { return std::fabs(a) < 0x1p63f ? int64_t(a) : 0; }
inline int64_t wrapped(int64_t a) { return int32_t(a); }
inline int64_t is_zero(int64_t a) { return a == 0; }
inline int64_t negated(int64_t a) { return int64_t(-uint64_t(a)); }
inline int64_t absolute(int64_t a) { return a < 0 ? negated(a) : a; }
inline float negated(float a) { return -a; }
inline float absolute(float a) { return std::fabs(a); }
inline float logarithm(float a) { return std::log(a); }
inline float log_one_plus(float a) { return std::log1p(a); }
inline float root(float a) { return std::sqrt(a); }
inline float inverse_root(float a) { return 1.0f / std::sqrt(a); }
inline float sine(float a) { return std::sin(a); }
inline float cosine(float a) { return std::cos(a); }
inline float softplus(float a) { return a > 20.0f ? a : std::log1p(std::exp(a)); }
inline float rounded_down(float a) { return std::floor(a); }
inline float power(float a, float b) { return b == 2.0f ? a * a : std::pow(a, b); }
// clang-format on

template <FloatType kType>
METALQ_INLINE Floats rounded(Floats a) {
  return as_stored(a, kType);
}

// The root is within Exponential's range, and its square overflows and underflows where it should.
METALQ_INLINE Floats exponential(Floats a) {
  const Floats limit = simd::splat(89.0f);
  const Floats root = kv::Exponential(0.5f * choose(a > limit, limit, a)).value();
  return root * root;
}

METALQ_INLINE Floats sigmoid(Floats a) {
  return 1.0f / (1.0f + exponential(-a));
}

METALQ_INLINE Floats silu(Floats a) {
  return a / (1.0f + exponential(-a));
}

template <Activation kActivation>
METALQ_INLINE Floats activated(Floats a) {
  return apply_gate(a, simd::splat(1.0f), kActivation);
}

// What a word turns its operands into, before it runs.
enum class Takes { kAlike, kFloats, kIntegers, kTruths };

struct Word {
  std::string_view name;
  int arity;
  Takes takes;
  Function on_floats;  // null if turning the operand is all that it does
  Function on_integers;
  bool gives_truth = false;
};

template <float (*formula)(float)>
constexpr Word function(std::string_view name) {
  return {name, 1, Takes::kFloats, unary<float, float, formula>, nullptr};
}

template <Floats (*formula)(Floats)>
constexpr Word vector_function(std::string_view name) {
  return {name, 1, Takes::kFloats, by_vector<formula>, nullptr};
}

template <template <class> class Operation>
constexpr Word operation(std::string_view name) {
  return {name, 2, Takes::kAlike, binary<float, float, arithmetic<float, Operation>>,
          binary<int64_t, int64_t, arithmetic<int64_t, Operation>>};
}

template <template <class> class Relation>
constexpr Word choice(std::string_view name) {
  return {name, 2, Takes::kAlike, binary<float, float, extreme<float, Relation>>,
          binary<int64_t, int64_t, extreme<int64_t, Relation>>};
}

template <template <class> class Relation>
constexpr Word relation(std::string_view name, Takes takes = Takes::kAlike) {
  constexpr Function kOnFloats = binary<float, int64_t, holds<float, Relation>>;
  return {name, 2, takes, kOnFloats, binary<int64_t, int64_t, holds<int64_t, Relation>>, true};
}

constexpr Word kWords[] = {
    {"float32", 1, Takes::kFloats, nullptr, nullptr},
    vector_function<rounded<FloatType::kFloat16>>("float16"),
    vector_function<rounded<FloatType::kBFloat16>>("bfloat16"),
    {"int64", 1, Takes::kIntegers, nullptr, nullptr},
    {"int32", 1, Takes::kIntegers, nullptr, unary<int64_t, int64_t, wrapped>},
    {"bool", 1, Takes::kAlike, unary<float, int64_t, truth>, unary<int64_t, int64_t, truth>, true},
    {"neg", 1, Takes::kAlike, unary<float, float, negated>, unary<int64_t, int64_t, negated>},
    {"abs", 1, Takes::kAlike, unary<float, float, absolute>, unary<int64_t, int64_t, absolute>},
    {"not", 1, Takes::kTruths, nullptr, unary<int64_t, int64_t, is_zero>},
    vector_function<exponential>("exp"),
    function<logarithm>("log"),
    function<log_one_plus>("log1p"),
    function<root>("sqrt"),
    function<inverse_root>("rsqrt"),
    function<sine>("sin"),
    function<cosine>("cos"),
    vector_function<kv::hyperbolic_tangent>("tanh"),
    vector_function<sigmoid>("sigmoid"),
    vector_function<silu>("silu"),
    vector_function<activated<Activation::kGelu>>("gelu"),
    vector_function<activated<Activation::kGeluTanh>>("gelu_tanh"),
    function<softplus>("softplus"),
    function<rounded_down>("floor"),
    operation<std::plus>("add"),
    operation<std::minus>("sub"),
    operation<std::multiplies>("mul"),
    choice<std::less>("min"),
    choice<std::greater>("max"),
    {"div", 2, Takes::kFloats, binary<float, float, arithmetic<float, std::divides>>, nullptr},
    {"pow", 2, Takes::kFloats, binary<float, float, power>, nullptr},
    relation<std::equal_to>("eq"),
    relation<std::not_equal_to>("ne"),
    relation<std::less>("lt"),
    relation<std::less_equal>("le"),
    relation<std::greater>("gt"),
    relation<std::greater_equal>("ge"),
    relation<std::logical_and>("and", Takes::kTruths),
    relation<std::logical_or>("or", Takes::kTruths),
    {"where", 3, Takes::kAlike, where<float>, where<int64_t>},
};

struct Step {
  enum Action { kApply, kLoad, kTake, kFloat, kInteger };

  Action action;
  int slot;
  Function function = nullptr;
  int64_t integer = 0;  // a literal, or an input's number
  float real = 0;
};

// Built a word at a time.
class Program {
 public:
  std::vector<Step> steps;
  // Bit i is for input i.
  unsigned loaded = 0, taken = 0;

  explicit Program(unsigned float_inputs) : float_inputs_(float_inputs) {}

  int depth() const { return depth_; }

  // False if it is malformed.
  bool add_words(std::string_view text) {
    for (int count = 0; count < kMostWords; ++count) {
      const size_t space = text.find(' ');
      if (!add(text.substr(0, space))) return false;
      if (space == text.npos) return true;
      text.remove_prefix(space + 1);
    }
    return false;
  }

  bool add(std::string_view name) {
    for (const Word& word : kWords) {
      if (word.name == name) return apply(word);
    }
    if (const int input = input_after("x", name); input >= 0) {
      loaded |= 1u << input;
      return push({Step::kLoad, depth_, nullptr, input}, float_inputs_ >> input & 1);
    }
    if (const int input = input_after("take", name); input >= 0) {
      if (depth_ == 0 || is_float_[--depth_]) return false;
      taken |= 1u << input;
      return push({Step::kTake, depth_, nullptr, input}, float_inputs_ >> input & 1);
    }
    return add_literal(name);
  }

  // As if the value on top had been computed again, into the next slot.
  void repeat_kind() {
    is_float_[depth_] = is_float_[depth_ - 1];
    ++depth_;
  }

 private:
  static int input_after(std::string_view prefix, std::string_view name) {
    const bool fits = name.size() == prefix.size() + 1 && name.substr(0, prefix.size()) == prefix;
    return fits && name.back() >= '0' && name.back() <= '7' ? name.back() - '0' : -1;
  }

  static bool skip(std::string_view& text, char sign) {
    if (text.empty() || text.front() != sign) return false;
    text.remove_prefix(1);
    return true;
  }

  static std::string_view skip_digits(std::string_view& text) {
    const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
    text.remove_prefix(digits.size());
    return digits;
  }

  bool push(Step step, bool is_float) {
    if (depth_ == kDeepest) return false;
    steps.push_back(step);
    is_float_[depth_++] = is_float;
    return true;
  }

  bool push_float(double value) {
    return push({Step::kFloat, depth_, nullptr, 0, float(value)}, true);
  }

  bool add_literal(std::string_view text) {
    if (text == "nan") return push_float(NAN);
    int64_t integer;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), integer);
    if (end == text.data() + text.size()) {
      return error == std::errc() && push({Step::kInteger, depth_, nullptr, integer}, false);
    }
    const double sign = skip(text, '-') ? -1 : 1;
    if (text == "inf") return push_float(sign * INFINITY);
    const std::string whole(skip_digits(text));
    std::string fraction;
    if (whole.empty() || (skip(text, '.') && (fraction = skip_digits(text)).empty())) return false;
    int exponent = 0;
    if (skip(text, 'e')) {
      const bool is_negative = skip(text, '-');
      if (!is_negative && !skip(text, '+')) return false;
      const std::string digits(skip_digits(text));
      if (digits.empty() || digits.size() > 3) return false;
      exponent = (is_negative ? -1 : 1) * std::stoi(digits);
    }
    // With no decimal point, which strtod would take from the locale.
    const auto plain = whole + fraction + "e" + std::to_string(exponent - int(fraction.size()));
    return text.empty() && push_float(sign * std::strtod(plain.c_str(), nullptr));
  }

  void turn(int slot, Takes into) {
    if (is_float_[slot] == (into == Takes::kFloats)) return;
    Function function = unary<int64_t, float, to_float>;
    if (into == Takes::kIntegers) function = unary<float, int64_t, truncated>;
    if (into == Takes::kTruths) function = unary<float, int64_t, truth>;
    steps.push_back({Step::kApply, slot, function});
  }

  bool apply(const Word& word) {
    const int first = depth_ - word.arity;
    if (first < 0) return false;
    const bool has_condition = word.arity == 3;
    if (has_condition) turn(first, Takes::kTruths);
    Takes takes = word.takes;
    if (takes == Takes::kAlike) {
      const bool* values = is_float_ + first + has_condition;
      const bool any_float = values[0] || is_float_[depth_ - 1];
      takes = any_float ? Takes::kFloats : Takes::kIntegers;
    }
    for (int slot = first + has_condition; slot < depth_; ++slot) turn(slot, takes);
    const bool on_floats = takes == Takes::kFloats;
    if (const Function function = on_floats ? word.on_floats : word.on_integers) {
      steps.push_back({Step::kApply, first, function});
    }
    is_float_[first] = on_floats && !word.gives_truth;
    depth_ = first + 1;
    return true;
  }

  unsigned float_inputs_;
  int depth_ = 0;
  bool is_float_[kDeepest] = {};
};

}  // namespace metalq::expression
