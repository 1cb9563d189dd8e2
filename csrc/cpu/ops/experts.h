// Routed experts, in one stack or in an arena's slots (a wave). Each run of entries is gathered and
// goes through `linear`, so a token's bits depend neither on the thread count nor on other tokens.
#pragma once

#include "../routing.h"

namespace metalq {

struct ExpertMatrices {
  const FormatKernels* format;
  PackedMatrix first;
  int64_t stride;  // from one expert or slot to the next, in bytes
};

struct GroupedArgs {
  Choices choices;
  ExpertMatrices weight;
  FloatType type;     // of x, bias and out
  const void* x;      // a row for every `x_entries` entries
  int64_t x_entries;  // 1, or top_k
  const void* bias;   // [experts, rows], or null
  void* out;          // [tokens, top_k, rows]
};

// Makes the result `values + scale * sum`, rounded after each operation.
struct MoeResidual {
  const void* values = nullptr;  // like the result, or null
  float scale = 1;
};

struct MoeArgs {
  Choices choices;
  ExpertMatrices gate_up;
  ExpertMatrices down;
  Activation activation;
  FloatType type;        // of x and out
  const void* x;         // [tokens, hidden]
  const float* weights;  // [tokens, top_k]
  void* out;             // [tokens, hidden]
  MoeResidual residual = {};
};

struct CombineArgs {
  Choices choices;
  const float* results;  // [tokens, top_k, hidden]
  const float* weights;  // [tokens, top_k]
  int64_t hidden;
  FloatType type;
  void* out;  // [tokens, hidden]
  MoeResidual residual = {};
};

// A wave leaves the rows of dropped entries alone too; otherwise they become zeros.
void grouped_linear(const GroupedArgs& args, ThreadPool pool);
void moe(const MoeArgs& args, ThreadPool pool);
// The two halves of `moe`. The first uses neither `weights` nor `out`.
void moe_entries(const MoeArgs& args, float* results, ThreadPool pool);
void moe_combine(const CombineArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_EXPERTS_KERNELS

#include <memory>

#include "../float_io.h"
#include "linear.h"

namespace metalq {
namespace {

constexpr FloatType kFloat = FloatType::kFloat32;
// Bounds the results that wait to be combined.
constexpr int64_t kMostChunkValues = 8 << 20;

Projection projection_of(const ExpertMatrices& matrices,
                         int64_t slot,
                         const float* bias = nullptr) {
  PackedMatrix matrix = matrices.first;
  matrix.data += slot * matrices.stride;
  return {matrices.format, matrix, bias};
}

float* at_least(std::vector<float>& scratch, int64_t values) {
  if (static_cast<int64_t>(scratch.size()) < values) scratch.resize(values);
  return scratch.data();
}

void gather(
    const Run& run, const void* x, FloatType type, int64_t x_entries, int64_t width, float* rows) {
  for (int64_t i = 0; i < run.count; ++i) {
    convert(element(x, type, run.entries[i] / x_entries * width), type, rows + i * width, kFloat,
            width);
  }
}

void scatter(const Run& run, const float* rows, int64_t width, void* out, FloatType type) {
  for (int64_t i = 0; i < run.count; ++i) {
    convert(rows + i * width, kFloat, element(out, type, run.entries[i] * width), type, width);
  }
}

struct GroupedWorker {
  const GroupedArgs& args;
  std::vector<float> scratch = {};

  void operator()(const Run& run, ThreadPool pool) {
    const int64_t width = args.weight.first.width, rows = args.weight.first.rows;
    float* bias = at_least(scratch, rows + run.count * (width + rows));
    float *x = bias + rows, *y = x + run.count * width;
    if (args.bias) {
      convert(element(args.bias, args.type, run.expert * rows), args.type, bias, kFloat, rows);
    }
    gather(run, args.x, args.type, args.x_entries, width, x);
    const int64_t slot = slot_of(run.expert, args.choices);
    const Projection weight = projection_of(args.weight, slot, args.bias ? bias : nullptr);
    linear({{weight}, run.count, kFloat, x, y}, pool);
    scatter(run, y, rows, args.out, args.type);
  }
};

struct MoeWorker {
  const MoeArgs& args;
  float* results;
  std::vector<float> scratch = {};

  void operator()(const Run& run, ThreadPool pool) {
    const int64_t hidden = args.gate_up.first.width, inner = args.down.first.width;
    float* rows = at_least(scratch, run.count * (hidden + inner));
    float* gated = rows + run.count * hidden;
    const int64_t slot = slot_of(run.expert, args.choices);
    Projection gate = projection_of(args.gate_up, slot), up = gate;
    gate.weight.rows = up.weight.rows = inner;
    up.weight.data += inner * up.weight.row_stride;
    gather(run, args.x, args.type, args.choices.top_k, hidden, rows);
    linear({{gate, up}, run.count, kFloat, rows, gated, {}, args.activation}, pool);
    linear({{projection_of(args.down, slot)}, run.count, kFloat, gated, rows}, pool);
    scatter(run, rows, hidden, results, kFloat);
  }
};

void combine(const CombineArgs& args, int64_t token) {
  const int64_t hidden = args.hidden, top_k = args.choices.top_k;
  for (int64_t i = 0; i < hidden; i += kLanes) {
    const int lanes = std::min<int64_t>(kLanes, hidden - i);
    Floats sum = {};
    for (int64_t entry = token * top_k; entry < (token + 1) * top_k; ++entry) {
      if (!is_kept(args.choices.ids[entry], args.choices)) continue;
      sum += args.weights[entry] * load_floats(args.results + entry * hidden + i, kFloat, lanes);
    }
    if (args.residual.values) {
      const void* residual = element(args.residual.values, args.type, token * hidden + i);
      const Floats term = as_stored(args.residual.scale * as_stored(sum, args.type), args.type);
      sum = load_floats(residual, args.type, lanes) + term;
    }
    store_floats(element(args.out, args.type, token * hidden + i), args.type, sum, lanes);
  }
}

void clear_dropped(const GroupedArgs& args) {
  const int64_t rows = args.weight.first.rows;
  for (int64_t entry = 0; entry < args.choices.tokens * args.choices.top_k; ++entry) {
    if (is_kept(args.choices.ids[entry], args.choices)) continue;
    std::memset(element(args.out, args.type, entry * rows), 0, rows * size_of(args.type));
  }
}

}  // namespace

void grouped_linear(const GroupedArgs& args, ThreadPool pool) {
  if (args.weight.first.rows == 0) return;
  if (!args.choices.slots) clear_dropped(args);
  for_each_run(Routing(args.choices), pool, GroupedWorker{args});
}

void moe_entries(const MoeArgs& args, float* results, ThreadPool pool) {
  for_each_run(Routing(args.choices), pool, MoeWorker{args, results});
}

void moe_combine(const CombineArgs& args, ThreadPool pool) {
  const int64_t token_values = args.choices.top_k * args.hidden;
  parallel_for(pool, args.choices.tokens, token_values / 4, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) combine(args, token);
  });
}

void moe(const MoeArgs& args, ThreadPool pool) {
  const int64_t tokens = args.choices.tokens, top_k = args.choices.top_k;
  const int64_t hidden = args.gate_up.first.width, token_values = top_k * hidden;
  const int64_t step = std::min(tokens, kMostChunkValues / (token_values + 1) + 1);
  const std::unique_ptr<float[]> results(new float[step * token_values]);
  for (int64_t first = 0; first < tokens; first += step) {
    MoeArgs chunk = args;
    chunk.choices.tokens = std::min(step, tokens - first);
    chunk.choices.ids += first * top_k;
    chunk.weights += first * top_k;
    chunk.x = element(args.x, args.type, first * hidden);
    chunk.out = element(args.out, args.type, first * hidden);
    if (args.residual.values) {
      chunk.residual.values = element(args.residual.values, args.type, first * hidden);
    }
    moe_entries(chunk, results.get(), pool);
    moe_combine(
        {chunk.choices, results.get(), chunk.weights, hidden, args.type, chunk.out, chunk.residual},
        pool);
  }
}

}  // namespace metalq

#endif  // METALQ_EXPERTS_KERNELS

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"

namespace metalq {

constexpr int64_t kMostExperts = 1024;

// The named format, if `packed` holds a matrix of it for each expert.
inline const FormatKernels* stack_format_of(const at::Tensor& packed, const c10::IValue& name) {
  const FormatKernels* format = format_of(packed, name);
  const bool fits =
      format && packed.dim() == 3 && packed.size(0) >= 1 && packed.size(0) <= kMostExperts;
  return fits ? format : nullptr;
}

// The experts' matrices, copied only if a row's own bytes are not adjacent.
class PackedStack {
 public:
  PackedStack(const at::Tensor& packed, const FormatKernels& format)
      : format_(format), stack_(packed.stride(2) == 1 ? packed : packed.contiguous()) {}

  ExpertMatrices matrices() const {
    const auto* data = static_cast<const uint8_t*>(stack_.const_data_ptr());
    return {&format_,
            {data, stack_.size(1), stack_.stride(1), width_of(stack_, format_)},
            stack_.stride(0)};
  }

 private:
  const FormatKernels& format_;
  at::Tensor stack_;
};

inline Choices choices_of(const at::Tensor& long_ids, int64_t experts) {
  return {static_cast<const int64_t*>(long_ids.const_data_ptr()), long_ids.size(0),
          long_ids.size(1), experts};
}

inline at::Tensor grouped_linear_op(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const at::Tensor& ids = arguments[1].toTensor();
  const at::Tensor& packed = arguments[2].toTensor();
  const FormatKernels* format = stack_format_of(packed, arguments[3]);
  if (!format || !is_dense_cpu(x) || !are_ids(ids) || ids.dim() != 2) return {};
  const auto type = float_type(x.scalar_type());
  const int64_t tokens = ids.size(0), top_k = ids.size(1), width = width_of(packed, *format);
  const bool is_shared = x.sizes().equals({tokens, width});
  if (!type || !(is_shared || x.sizes().equals({tokens, top_k, width}))) return {};
  at::Tensor bias;
  if (!take_operand(arguments[4], x, leading_sizes(packed), bias)) return {};

  const PackedStack weight(packed, *format);
  const at::Tensor long_ids = dense_as(ids, at::kLong), rows = x.contiguous();
  at::Tensor out = empty_rows(ids.sizes(), packed.size(1), x.scalar_type());
  grouped_linear(
      {choices_of(long_ids, packed.size(0)), weight.matrices(), *type, rows.const_data_ptr(),
       is_shared ? top_k : 1, data_or_null(bias), out.mutable_data_ptr()},
      torch_threads());
  return out;
}

// The arguments of `_residual_moe` go on with the residual and the scale.
inline at::Tensor moe_op(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const at::Tensor& ids = arguments[1].toTensor();
  const at::Tensor& weights = arguments[2].toTensor();
  const at::Tensor& gate_up = arguments[3].toTensor();
  const at::Tensor& down = arguments[5].toTensor();
  const FormatKernels* gate_up_format = stack_format_of(gate_up, arguments[4]);
  const FormatKernels* down_format = stack_format_of(down, arguments[6]);
  const auto activation = activation_named(arguments[7].toStringRef());
  if (!gate_up_format || !down_format || !activation) return {};
  if (!is_dense_cpu(x) || !is_dense_cpu(weights) || !are_ids(ids) || ids.dim() != 2) return {};
  const auto type = float_type(x.scalar_type());
  if (!type || !float_type(weights.scalar_type()) || weights.sizes() != ids.sizes()) return {};
  const int64_t experts = gate_up.size(0), hidden = width_of(gate_up, *gate_up_format);
  if (!x.sizes().equals({ids.size(0), hidden}) || !leading_sizes(down).equals({experts, hidden}) ||
      gate_up.size(1) != 2 * width_of(down, *down_format)) {
    return {};
  }
  const bool has_residual = arguments.size() > 8;
  at::Tensor residual;
  if (has_residual && !take_operand(arguments[8], x, x.sizes(), residual)) return {};
  const float scale = has_residual ? static_cast<float>(arguments[9].toDouble()) : 1;

  const PackedStack first(gate_up, *gate_up_format), second(down, *down_format);
  const at::Tensor long_ids = dense_as(ids, at::kLong), rows = x.contiguous();
  const at::Tensor float_weights = dense_as(weights, at::kFloat);
  at::Tensor out = empty_rows(leading_sizes(x), hidden, x.scalar_type());
  moe({choices_of(long_ids, experts),
       first.matrices(),
       second.matrices(),
       *activation,
       *type,
       rows.const_data_ptr(),
       static_cast<const float*>(float_weights.const_data_ptr()),
       out.mutable_data_ptr(),
       {data_or_null(residual), scale}},
      torch_threads());
  return out;
}

// The named format, if `packed` holds a matrix of it in each slot and can be read in place.
inline const FormatKernels* arena_format_of(const at::Tensor& packed, const c10::IValue& name) {
  const FormatKernels* format = format_of(packed, name);
  const bool fits = format && packed.dim() == 3 && packed.size(0) >= 1 && packed.stride(2) == 1;
  return fits ? format : nullptr;
}

inline bool is_slot_table(const at::Tensor& slots) {
  return is_dense_cpu(slots) && slots.scalar_type() == at::kInt && slots.dim() == 1 &&
         slots.is_contiguous() && slots.size(0) >= 1 && slots.size(0) <= kMostExperts;
}

inline bool holds_entries(const at::Tensor& out,
                          const at::Tensor& ids,
                          int64_t width,
                          at::ScalarType dtype) {
  return is_dense_cpu(out) && out.scalar_type() == dtype && out.is_contiguous() &&
         out.sizes().equals({ids.size(0), ids.size(1), width});
}

inline Choices wave_choices_of(const at::Tensor& long_ids, const at::Tensor& slots, int64_t count) {
  Choices choices = choices_of(long_ids, slots.size(0));
  choices.slots = static_cast<const int32_t*>(slots.const_data_ptr());
  for (int64_t expert = 0; expert < choices.experts; ++expert) {
    const int64_t slot = choices.slots[expert];
    TORCH_CHECK_INDEX(slot >= -1 && slot < count, "slot ", slot, " of expert ", expert,
                      " is out of range for a buffer of ", count, " slots");
  }
  return choices;
}

inline at::Tensor grouped_wave_op(Arguments arguments) {
  const at::Tensor& out = arguments[0].toTensor();
  const at::Tensor& x = arguments[1].toTensor();
  const at::Tensor& ids = arguments[2].toTensor();
  const at::Tensor& slots = arguments[3].toTensor();
  const at::Tensor& packed = arguments[4].toTensor();
  const FormatKernels* format = arena_format_of(packed, arguments[5]);
  if (!format || !is_dense_cpu(x) || !are_ids(ids) || ids.dim() != 2) return {};
  const auto type = float_type(x.scalar_type());
  const int64_t tokens = ids.size(0), top_k = ids.size(1), width = width_of(packed, *format);
  const bool is_shared = x.sizes().equals({tokens, width});
  if (!type || !(is_shared || x.sizes().equals({tokens, top_k, width}))) return {};
  if (!is_slot_table(slots) || !holds_entries(out, ids, packed.size(1), x.scalar_type())) return {};
  at::Tensor bias;
  if (!take_operand(arguments[6], x, {slots.size(0), packed.size(1)}, bias)) return {};

  const PackedStack weight(packed, *format);
  const at::Tensor long_ids = dense_as(ids, at::kLong), rows = x.contiguous();
  grouped_linear(
      {wave_choices_of(long_ids, slots, packed.size(0)), weight.matrices(), *type,
       rows.const_data_ptr(), is_shared ? top_k : 1, data_or_null(bias), out.mutable_data_ptr()},
      torch_threads());
  return empty_rows({}, 0, x.scalar_type());
}

inline at::Tensor moe_wave_op(Arguments arguments) {
  const at::Tensor& results = arguments[0].toTensor();
  const at::Tensor& x = arguments[1].toTensor();
  const at::Tensor& ids = arguments[2].toTensor();
  const at::Tensor& slots = arguments[3].toTensor();
  const at::Tensor& gate_up = arguments[4].toTensor();
  const at::Tensor& down = arguments[6].toTensor();
  const FormatKernels* gate_up_format = arena_format_of(gate_up, arguments[5]);
  const FormatKernels* down_format = arena_format_of(down, arguments[7]);
  const auto activation = activation_named(arguments[8].toStringRef());
  if (!gate_up_format || !down_format || !activation) return {};
  if (!is_dense_cpu(x) || !are_ids(ids) || ids.dim() != 2 || !is_slot_table(slots)) return {};
  const auto type = float_type(x.scalar_type());
  const int64_t count = gate_up.size(0), hidden = width_of(gate_up, *gate_up_format);
  if (!type || !x.sizes().equals({ids.size(0), hidden}) ||
      !leading_sizes(down).equals({count, hidden}) ||
      gate_up.size(1) != 2 * width_of(down, *down_format) ||
      !holds_entries(results, ids, hidden, at::kFloat) || arguments[9].toInt() < ids.size(0)) {
    return {};
  }

  const PackedStack first(gate_up, *gate_up_format), second(down, *down_format);
  const at::Tensor long_ids = dense_as(ids, at::kLong), rows = x.contiguous();
  moe_entries({wave_choices_of(long_ids, slots, count), first.matrices(), second.matrices(),
               *activation, *type, rows.const_data_ptr(), nullptr, nullptr},
              static_cast<float*>(results.mutable_data_ptr()), torch_threads());
  return empty_rows({}, 0, x.scalar_type());
}

inline at::Tensor moe_combine_op(Arguments arguments) {
  const at::Tensor& results = arguments[0].toTensor();
  const at::Tensor& ids = arguments[1].toTensor();
  const at::Tensor& weights = arguments[2].toTensor();
  const int64_t experts = arguments[3].toInt();
  const at::ScalarType dtype = arguments[4].toScalarType();
  const auto type = float_type(dtype);
  if (!type || experts < 1 || experts > kMostExperts || !are_ids(ids) || ids.dim() != 2) return {};
  if (!is_float_rows(weights) || weights.sizes() != ids.sizes() || !is_float_rows(results) ||
      !holds_entries(results, ids, results.size(-1), at::kFloat)) {
    return {};
  }

  const at::Tensor long_ids = dense_as(ids, at::kLong);
  const at::Tensor float_weights = dense_as(weights, at::kFloat);
  const int64_t hidden = results.size(2);
  at::Tensor out = empty_rows(leading_sizes(ids), hidden, dtype);
  moe_combine({choices_of(long_ids, experts), static_cast<const float*>(results.const_data_ptr()),
               static_cast<const float*>(float_weights.const_data_ptr()), hidden, *type,
               out.mutable_data_ptr()},
              torch_threads());
  return out;
}

const Operator<grouped_linear_op> kGroupedLinear("grouped_linear");
const Operator<moe_op> kMoe("moe");
const Operator<moe_op> kResidualMoe("_residual_moe");
const Operator<grouped_wave_op> kGroupedWave("_grouped_wave");
const Operator<moe_wave_op> kMoeWave("_moe_wave");
const Operator<moe_combine_op> kMoeCombine("_moe_combine");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
