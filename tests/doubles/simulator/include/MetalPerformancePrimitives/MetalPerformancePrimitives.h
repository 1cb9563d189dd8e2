// matmul2d for one simdgroup. The names are those that MLX uses, and the refusals those that
// docs/internals.md#metal-4 lists.
//
// METAL_SIM_LANE_LAYOUT 0 gives a lane runs of four along the innermost index. 1 gives it runs of
// two along the other.
#pragma once

#include "../metal_tensor"

namespace metal_sim {

enum class Operand { kLeft, kRight, kDestination };

template <typename T, int kInner, int kOuter, Operand>
class Cooperative {
  enum { kHeld = kInner * kOuter / kLanes };
  T values_[kHeld];

 public:
  using metal_sim_Value = T;
  explicit Cooperative(Line) {
    for (int i = 0; i < kHeld; ++i) values_[i] = T(NAN);
  }
  // Its size is the chip's business, so it is no ordinary value.
  Cooperative(const Cooperative&) = delete;

  uint16_t get_capacity() const { return kHeld; }
  T& operator[](uint16_t i) { return values_[i]; }

  metal::array<int, 2> get_multidimensional_index(uint16_t i) const {
    const int lane = metal_sim_lane();
    if (METAL_SIM_LANE_LAYOUT == 0) {
      const int run = i / 4 * kLanes + lane;
      return {run % (kInner / 4) * 4 + i % 4, run / (kInner / 4)};
    }
    const int run = i / 2 * kLanes + (kLanes - 1 - lane);
    return {run % kInner, run / kInner * 2 + i % 2};
  }
};

METAL_SIM_UNCHECKED inline void put(Word matrix, int index, float value) {
  ((thread float*)matrix)[index] = value;
}

METAL_SIM_UNCHECKED inline float dot(Word left, Word right, int count) {
  float sum = 0;
  for (int k = 0; k < count; ++k) sum += ((thread float*)left)[k] * ((thread float*)right)[k];
  return sum;
}

// Each of these writes a lane's part of an input, [kRows, kDepth], to `matrix`.
template <int kRows, int kDepth, Operand kRole, typename T>
void share(thread Cooperative<T, kDepth, kRows, kRole>& input, Word matrix, Line) {
  for (uint16_t i = 0; i < input.get_capacity(); ++i) {
    const auto index = input.get_multidimensional_index(i);
    put(matrix, index[1] * kDepth + index[0], float(input[i]));
  }
}

template <int kRows, int kDepth, Operand, typename Element, typename... Rest>
void share(thread metal::tensor<Element, Rest...>& input, Word matrix, Line line) {
  const int rows = input.metal_sim_extents.metal_sim_outer, stride = input.metal_sim_strides[1];
  metal_sim_uniform(Operation::kMatrixLoad, line, Word(input.metal_sim_data),
                    Word(rows) << 32 | stride);
  // A static K is read whole, whatever the extent. Rows past the edge are not read.
  for (int i = metal_sim_lane(); i < kRows * kDepth; i += kLanes) {
    const int row = i / kDepth;
    put(matrix, i, row < rows ? float(input.metal_sim_data[row * stride + i % kDepth]) : NAN);
  }
}

template <typename T>
constant constexpr bool kIsCooperative = false;
template <typename T, int kInner, int kOuter, Operand kRole>
constant constexpr bool kIsCooperative<Cooperative<T, kInner, kOuter, kRole>> = true;

}  // namespace metal_sim

namespace mpp {
namespace tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  ulong metal_sim_bits;

  constexpr matmul2d_descriptor(int m,
                                int n,
                                int k,
                                bool transpose_left,
                                bool transpose_right,
                                bool relaxed_precision,
                                mode kind = mode::multiply)
      : metal_sim_bits(ulong(m) << 48 | ulong(n) << 32 | ulong(k) << 16 | transpose_left << 3 |
                       transpose_right << 2 | relaxed_precision << 1 | int(kind)) {}
  // Before C++20, only a number can be a template's argument.
  constexpr operator ulong() const { return metal_sim_bits; }
};

template <ulong kDescriptor, typename Scope>
class matmul2d {
  enum : int {
    kM = kDescriptor >> 48,
    kN = kDescriptor >> 32 & 0xFFFF,
    kK = kDescriptor >> 16 & 0xFFFF,
    kAccumulates = kDescriptor & 1,
  };
  static_assert(__is_same(Scope, metal::execution_simdgroup),
                "cooperative inputs need one simdgroup");
  static_assert(kM % 8 == 0 && kN % 8 == 0 && (kM % 16 == 0 || kN % 16 == 0),
                "M and N are multiples of 8, and one of them of 16");
  static_assert(kK % 16 == 0, "a static K is a multiple of 16");
  static_assert((kDescriptor & 14) == 4, "only the right input is transposed, at full precision");

  template <typename Left, typename Right, typename Sum>
  static void check() {
    static_assert(__is_same(Left, Right), "the inputs have one type");
    static_assert(__is_same(Left, float) || __is_same(Left, half) || __is_same(Left, bfloat),
                  "the inputs are float, half or bfloat");
    static_assert(__is_same(Sum, float), "the sums are float");
  }

  template <typename T, int kInner, int kOuter, metal_sim::Operand kRole>
  using Held = metal_sim::Cooperative<T, kInner, kOuter, kRole>;
  using Destination = Held<float, kN, kM, metal_sim::Operand::kDestination>;

 public:
  template <typename Left, typename Right, typename Sum>
  auto get_left_input_cooperative_tensor() {
    check<Left, Right, Sum>();
    return Held<Left, kK, kM, metal_sim::Operand::kLeft>(metal_sim::Line());
  }

  template <typename Left, typename Right, typename Sum>
  auto get_right_input_cooperative_tensor() {
    check<Left, Right, Sum>();
    return Held<Right, kK, kN, metal_sim::Operand::kRight>(metal_sim::Line());
  }

  template <typename Left, typename Right, typename Sum>
  Destination get_destination_cooperative_tensor() {
    static_assert(__is_same(Left, metal::remove_addrspace_t<Left>) &&
                      __is_same(Right, metal::remove_addrspace_t<Right>),
                  "an operand's type has no address space; use remove_addrspace_t");
    check<typename Left::metal_sim_Value, typename Right::metal_sim_Value, Sum>();
    return Destination(metal_sim::Line());
  }

  template <typename Left, typename Right>
  void run(thread Left& left, thread Right& right, thread Destination& sums, METAL_SIM_LINE) {
    using namespace metal_sim;
    check<typename Left::metal_sim_Value, typename Right::metal_sim_Value, float>();
    static_assert(
        !(kIsCooperative<Left> && kIsCooperative<Right>) ||
            (kM % 16 == 0 && kN % 16 == 0 && kM <= 32 && kN <= 32 && kK <= 32 && kM + kN + kK > 48),
        "with two cooperative inputs, each size is 16 or 32, and one is 32");
    // The first lane's holds both inputs.
    __attribute__((uninitialized)) float room[(kM + kN) * kK];
    const Word lefts = value_of<Word>(exchange(Operation::kMatrixMultiply, line, Word(room)), 0);
    const Word rights = lefts + 4 * kM * kK;
    share<kM, kK, Operand::kLeft>(left, lefts, line);
    share<kN, kK, Operand::kRight>(right, rights, line);
    exchange(Operation::kMatrixMultiply, line, 0);
    for (uint16_t i = 0; i < sums.get_capacity(); ++i) {
      const auto index = sums.get_multidimensional_index(i);
      const float sum = dot(lefts + 4 * kK * index[1], rights + 4 * kK * index[0], kK);
      sums[i] = kAccumulates ? sums[i] + sum : sum;
    }
    exchange(Operation::kMatrixMultiply, line, 0);
  }
};

}  // namespace tensor_ops
}  // namespace mpp
