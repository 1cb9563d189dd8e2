// What recurrent layers are made of. The operators' records in Python say what each computes.
#pragma once

#include "../kernels.h"

namespace metalq {

constexpr int64_t kMostTaps = 8;

struct ShortConvArgs {
  StridedRows x;       // [batch, tokens] rows of `channels`
  void* state;         // [batch, channels, taps]
  const void* weight;  // [channels, taps]
  const void* bias;    // [channels], or null
  int64_t channels;
  int64_t taps;  // from 1 to kMostTaps
  bool silu;
  FloatType type;
  void* out;        // [batch, tokens, channels]
  int64_t counted;  // the tokens that enter the state
};

void short_conv(const ShortConvArgs& args, ThreadPool pool);

struct GatedNormArgs {
  StridedRows x;
  StridedRows gate;
  const void* weight;  // [groups, width], whose rows those of x take in turn
  int64_t groups;
  int64_t width;
  float eps;
  bool gate_first;
  FloatType type;
  void* out;  // [x.count(), width]
};

void gated_norm(const GatedNormArgs& args, ThreadPool pool);

struct GatedDeltaArgs {
  StridedRows qkv;         // [batch, tokens] rows
  float* state;            // [batch, key heads * group, key_size, value_size]
  StridedRows decay;       // [batch, tokens, key heads] rows of `group`
  StridedRows strength;    // alike
  const void* log_rate;    // [key heads * group]
  const void* decay_bias;  // alike
  int64_t group;
  int64_t key_size;
  int64_t value_size;
  FloatType type;
  FloatType parameter_type;
  void* out;        // [batch, tokens, key heads * group, value_size]
  int64_t counted;  // the tokens that enter the state
};

void gated_delta(const GatedDeltaArgs& args, ThreadPool pool);

// Each of the strided operands has a row for each sequence.
struct StateSpaceArgs {
  StridedRows x;
  float* state;  // [batch, heads, head_size, state_size]
  StridedRows time_step;
  StridedRows inward;
  StridedRows outward;
  const void* log_rate;   // [heads]
  const void* step_bias;  // alike
  const void* skip;       // alike
  int64_t heads;
  int64_t head_size;
  int64_t state_size;
  int64_t group;  // the heads that share `state_size` values of `inward` and `outward`
  FloatType type;
  FloatType parameter_type;
  void* out;  // [batch, heads, head_size]
};

void state_space_step(const StateSpaceArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_RECURRENT_KERNELS

#include "../gate.h"
#include "../norm.h"
#include "../parallel.h"

namespace metalq {
namespace {

constexpr FloatType kFloat = FloatType::kFloat32;
// What is added to the squared length of a query or a key.
constexpr double kLengthEps = 1e-6;

const void* row_of(const StridedRows& rows, FloatType type, int64_t row) {
  return element(rows.data, type, rows.offset(row));
}

float value_at(const void* array, FloatType type, int64_t index) {
  return load_floats(element(array, type, index), type, 1)[0];
}

float softplus(float value) {
  return value > 20 ? value : std::log1p(std::exp(value));
}

float sum_of_lanes(Floats values) {
  float sum = 0;
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    sum += values[lane];
  return sum;
}

// From `[lanes, taps]` in memory to a vector for each tap.
void load_taps(const void* source, FloatType type, int lanes, int64_t taps, Floats* vectors) {
  float values[kLanes * kMostTaps] = {};
  convert(source, type, values, kFloat, lanes * taps);
  for (int64_t tap = 0; tap < taps; ++tap) {
    for (int lane = 0; lane < kLanes; ++lane) vectors[tap][lane] = values[lane * taps + tap];
  }
}

void store_taps(void* target, FloatType type, int lanes, int64_t taps, const Floats* vectors) {
  float values[kLanes * kMostTaps];
  for (int64_t tap = 0; tap < taps; ++tap) {
    for (int lane = 0; lane < kLanes; ++lane) values[lane * taps + tap] = vectors[tap][lane];
  }
  convert(values, kFloat, target, type, lanes * taps);
}

void convolve(const ShortConvArgs& args, int64_t sequence, int64_t channel, int lanes) {
  const FloatType type = args.type;
  const int64_t taps = args.taps, tokens = args.x.sizes[1];
  void* state = element(args.state, type, (sequence * args.channels + channel) * taps);
  Floats window[kMostTaps] = {}, weights[kMostTaps] = {};
  load_taps(state, type, lanes, taps, window);
  load_taps(element(args.weight, type, channel * taps), type, lanes, taps, weights);
  const Floats bias =
      args.bias ? load_floats(element(args.bias, type, channel), type, lanes) : Floats{};
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t offset = sequence * args.x.strides[0] + token * args.x.strides[1] + channel;
    const Floats input = load_floats(element(args.x.data, type, offset), type, lanes);
    Floats sum = bias;
    for (int64_t tap = 0; tap < taps; ++tap) {
      window[tap] = tap + 1 < taps ? window[tap + 1] : input;
      sum = simd::multiply_add(weights[tap], window[tap], sum);
    }
    if (args.silu) sum = apply_gate(sum, simd::splat(1.0f), Activation::kSilu);
    const int64_t place = (sequence * tokens + token) * args.channels + channel;
    store_floats(element(args.out, type, place), type, sum, lanes);
    if (token + 1 == args.counted) store_taps(state, type, lanes, taps, window);
  }
}

// One token of one head, with its query and key scaled.
struct DeltaToken {
  const float* query;
  const float* key;
  const void* value;
  float fade;
  float strength;
  void* out;
};

// The columns of a state never meet. These are `kVectors` vectors of them, so that as many sums are
// in flight; only a single vector may have fewer lanes.
template <int kVectors>
METALQ_INLINE void step_columns(
    const GatedDeltaArgs& args, const DeltaToken& token, float* state, int64_t first, int lanes) {
  const FloatType type = args.type;
  const int64_t rows = args.key_size, stride = args.value_size;
  Floats changes[kVectors] = {}, results[kVectors] = {};
  for (int64_t row = 0; row < rows; ++row) {
    const Floats key = simd::splat(token.key[row]);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats old = load_floats(state + row * stride + first + v * kLanes, kFloat, lanes);
      changes[v] = simd::multiply_add(key, old, changes[v]);
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Floats value = load_floats(element(token.value, type, first + v * kLanes), type, lanes);
    changes[v] = token.strength * (value - token.fade * changes[v]);
  }
  const Floats fade = simd::splat(token.fade);
  for (int64_t row = 0; row < rows; ++row) {
    const Floats key = simd::splat(token.key[row]), query = simd::splat(token.query[row]);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      float* place = state + row * stride + first + v * kLanes;
      const Floats updated =
          simd::multiply_add(key, changes[v], fade * load_floats(place, kFloat, lanes));
      store_floats(place, kFloat, updated, lanes);
      results[v] = simd::multiply_add(query, updated, results[v]);
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    store_floats(element(token.out, type, first + v * kLanes), type, results[v], lanes);
  }
}

void scale_to_length(const void* x, FloatType type, int64_t size, double length, float* out) {
  const auto scale =
      static_cast<float>(length / std::sqrt(sum_of_squares(x, type, size, 1) + kLengthEps));
  for_each_vector(size, [&](int64_t i, int lanes) {
    store_floats(out + i, kFloat, scale * load_floats(element(x, type, i), type, lanes), lanes);
  });
}

void scan_head(const GatedDeltaArgs& args, int64_t sequence, int64_t head) {
  constexpr int kVectors = 4;
  const FloatType type = args.type;
  const int64_t tokens = args.decay.sizes[1], key_heads = args.decay.sizes[2];
  const int64_t heads = key_heads * args.group, key_head = head / args.group;
  const int64_t key_size = args.key_size, value_size = args.value_size;
  const float rate = std::exp(value_at(args.log_rate, args.parameter_type, head));
  const float bias = value_at(args.decay_bias, args.parameter_type, head);
  float* state = args.state + (sequence * heads + head) * key_size * value_size;
  Scratch<float> query(key_size), key(key_size);
  Scratch<float> passing(args.counted < tokens ? key_size * value_size : 0);
  for (int64_t index = sequence * tokens; index < (sequence + 1) * tokens; ++index) {
    if (index == sequence * tokens + args.counted) {
      std::copy_n(state, key_size * value_size, passing.data());
      state = passing.data();
    }
    const void* row = row_of(args.qkv, type, index);
    const auto gate = [&](const StridedRows& gates) {
      return value_at(row_of(gates, type, index * key_heads + key_head), type, head % args.group);
    };
    scale_to_length(element(row, type, key_head * key_size), type, key_size,
                    1 / std::sqrt(static_cast<double>(key_size)), query.data());
    scale_to_length(element(row, type, (key_heads + key_head) * key_size), type, key_size, 1,
                    key.data());
    const DeltaToken token{query.data(),
                           key.data(),
                           element(row, type, 2 * key_heads * key_size + head * value_size),
                           std::exp(-rate * softplus(gate(args.decay) + bias)),
                           1 / (1 + std::exp(-gate(args.strength))),
                           element(args.out, type, (index * heads + head) * value_size)};
    int64_t first = 0;
    for (; first + kVectors * kLanes <= value_size; first += kVectors * kLanes) {
      step_columns<kVectors>(args, token, state, first, kLanes);
    }
    for_each_vector(value_size - first, [&](int64_t i, int lanes) {
      step_columns<1>(args, token, state, first + i, lanes);
    });
  }
}

void step_head(const StateSpaceArgs& args, int64_t sequence, int64_t head) {
  const FloatType type = args.type;
  const int64_t size = args.state_size, shared = head / args.group * size;
  const auto own = [&](const void* values) { return value_at(values, args.parameter_type, head); };
  const float time_step =
      softplus(value_at(row_of(args.time_step, type, sequence), type, head) + own(args.step_bias));
  const float fade = std::exp(-std::exp(own(args.log_rate)) * time_step), skip = own(args.skip);
  const void* inward = element(row_of(args.inward, type, sequence), type, shared);
  const void* outward = element(row_of(args.outward, type, sequence), type, shared);
  const int64_t first_row = (sequence * args.heads + head) * args.head_size;

  // The head's inputs, each of which gives way to its result.
  Scratch<float> x(args.head_size);
  convert(element(row_of(args.x, type, sequence), type, head * args.head_size), type, x.data(),
          kFloat, args.head_size);
  for (int64_t row = 0; row < args.head_size; ++row) {
    float* state = args.state + (first_row + row) * size;
    const Floats input = simd::splat(time_step * x[row]);
    Floats sums = {};
    for_each_vector(size, [&](int64_t i, int lanes) {
      const Floats updated =
          simd::multiply_add(input, load_floats(element(inward, type, i), type, lanes),
                             fade * load_floats(state + i, kFloat, lanes));
      store_floats(state + i, kFloat, updated, lanes);
      sums = simd::multiply_add(updated, load_floats(element(outward, type, i), type, lanes), sums);
    });
    x[row] = sum_of_lanes(sums) + skip * x[row];
  }
  convert(x.data(), kFloat, element(args.out, type, first_row), type, args.head_size);
}

}  // namespace

void short_conv(const ShortConvArgs& args, ThreadPool pool) {
  const int64_t vectors = divide_up(args.channels, kLanes);
  const int64_t cycles = 4 * kLanes * args.taps + 40 * args.x.sizes[1];
  parallel_for(pool, args.x.sizes[0] * vectors, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t channel = item % vectors * kLanes;
      const int64_t lanes = std::min<int64_t>(kLanes, args.channels - channel);
      convolve(args, item / vectors, channel, static_cast<int>(lanes));
    }
  });
}

void gated_norm(const GatedNormArgs& args, ThreadPool pool) {
  const FloatType type = args.type;
  const int64_t width = args.width;
  if (width == 0) return;
  parallel_for(pool, args.x.count(), 4 * width, [&](int64_t begin, int64_t end) {
    Scratch<float> gated(width);
    for (int64_t row = begin; row < end; ++row) {
      const auto at = [&](const void* values, int64_t i, int lanes) {
        return load_floats(element(values, type, i), type, lanes);
      };
      const void* x = row_of(args.x, type, row);
      const void* gate = row_of(args.gate, type, row);
      const void* weight = element(args.weight, type, row % args.groups * width);
      for_each_vector(width, [&](int64_t i, int lanes) {
        const Floats values = apply_gate(at(gate, i, lanes), at(x, i, lanes), Activation::kSilu);
        store_floats(gated.data() + i, kFloat, values, lanes);
      });
      const float scale = args.gate_first
                              ? inverse_root_mean_square(gated.data(), kFloat, width, args.eps)
                              : inverse_root_mean_square(x, type, width, args.eps);
      for_each_vector(width, [&](int64_t i, int lanes) {
        const Floats values = load_floats(gated.data() + i, kFloat, lanes) * scale;
        store_floats(element(args.out, type, row * width + i), type, values * at(weight, i, lanes),
                     lanes);
      });
    }
  });
}

void gated_delta(const GatedDeltaArgs& args, ThreadPool pool) {
  const int64_t heads = args.decay.sizes[2] * args.group;
  const int64_t cycles = args.decay.sizes[1] * (200 + args.key_size * args.value_size / 4);
  parallel_for(pool, args.decay.sizes[0] * heads, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) scan_head(args, item / heads, item % heads);
  });
}

void state_space_step(const StateSpaceArgs& args, ThreadPool pool) {
  const int64_t heads = args.heads, cycles = args.head_size * (20 + args.state_size / 4);
  parallel_for(pool, args.x.sizes[0] * heads, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) step_head(args, item / heads, item % heads);
  });
}

}  // namespace metalq

#endif  // METALQ_RECURRENT_KERNELS

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"

namespace metalq {

inline bool is_state(const at::Tensor& state, at::ScalarType dtype, at::IntArrayRef shape) {
  return is_array(state, dtype, shape) && state.is_contiguous();
}

// Makes a value for each head dense. Undefined unless it is of floats, and of the first's dtype.
inline at::Tensor head_parameter(const c10::IValue& given,
                                 const c10::IValue& first,
                                 int64_t heads) {
  const at::Tensor& tensor = given.toTensor();
  const bool fits = is_float_rows(first.toTensor()) && goes_with(tensor, first.toTensor(), {heads});
  return fits ? tensor.contiguous() : at::Tensor();
}

// The tokens that enter the state. Nothing if `count` is not a tensor of one int64.
inline std::optional<int64_t> counted_tokens(const c10::IValue& count, int64_t tokens) {
  if (count.isNone() || !count.toTensor().defined()) return tokens;
  if (!is_array(count.toTensor(), at::kLong, {1})) return std::nullopt;
  const int64_t counted = *static_cast<const int64_t*>(count.toTensor().const_data_ptr());
  TORCH_CHECK_INDEX(counted >= 0 && counted <= tokens, "count must be from 0 to ", tokens, ", got ",
                    counted);
  return counted;
}

// x, state, weight, bias, silu, count
inline at::Tensor short_conv_op(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const at::Tensor& state = arguments[1].toTensor();
  if (!is_float_rows(x) || x.dim() != 3 || !is_dense_cpu(state) || state.dim() != 3) return {};
  const int64_t channels = x.size(2), taps = state.size(2);
  at::Tensor weight, bias;
  if (taps < 1 || taps > kMostTaps) return {};
  if (!is_state(state, x.scalar_type(), {x.size(0), channels, taps})) return {};
  if (!take_operand(arguments[2], x, {channels, 1, taps}, weight) || !weight.defined()) return {};
  if (!take_operand(arguments[3], x, {channels}, bias)) return {};
  const std::optional<int64_t> counted = counted_tokens(arguments[5], x.size(1));
  if (!counted) return {};

  const FloatRows rows(x);
  at::Tensor out = at::detail::empty_cpu(x.sizes(), x.scalar_type());
  short_conv(
      {rows.rows(), state.mutable_data_ptr(), weight.const_data_ptr(), data_or_null(bias), channels,
       taps, arguments[4].toBool(), *float_type(x.scalar_type()), out.mutable_data_ptr(), *counted},
      torch_threads());
  return out;
}

// x, gate, weight, eps, gate_first
inline at::Tensor gated_norm_op(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const at::Tensor& gate = arguments[1].toTensor();
  const at::Tensor& given = arguments[2].toTensor();
  if (!is_float_rows(x) || !goes_with(gate, x, x.sizes()) || !is_dense_cpu(given)) return {};
  const int64_t dims = given.dim() == 2 && x.dim() >= 2 ? 2 : 1;
  if (!goes_with(given, x, x.sizes().slice(x.dim() - dims))) return {};

  const FloatRows rows(x), gates(gate);
  const at::Tensor weight = given.contiguous();
  at::Tensor out = at::detail::empty_cpu(x.sizes(), x.scalar_type());
  gated_norm({rows.rows(), gates.rows(), weight.const_data_ptr(), dims == 2 ? weight.size(0) : 1,
              x.size(-1), static_cast<float>(arguments[3].toDouble()), arguments[4].toBool(),
              *float_type(x.scalar_type()), out.mutable_data_ptr()},
             torch_threads());
  return out;
}

// qkv, state, decay, strength, log_rate, decay_bias, count
inline at::Tensor gated_delta_op(Arguments arguments) {
  const at::Tensor& qkv = arguments[0].toTensor();
  const at::Tensor& state = arguments[1].toTensor();
  const at::Tensor& decay = arguments[2].toTensor();
  const at::Tensor& strength = arguments[3].toTensor();
  if (!is_float_rows(qkv) || !is_dense_cpu(state) || state.dim() != 4) return {};
  if (!is_dense_cpu(decay) || decay.dim() != 4) return {};
  const int64_t batch = decay.size(0), tokens = decay.size(1), key_heads = decay.size(2);
  const int64_t group = decay.size(3), heads = key_heads * group;
  const int64_t key_size = state.size(2), value_size = state.size(3);
  // The GPU's limits, so that every device takes the same calls.
  if (key_size < 8 || key_size > 256 || value_size < 8 || key_size % 8 || value_size % 8) return {};
  const at::Tensor log_rate = head_parameter(arguments[4], arguments[4], heads);
  const at::Tensor decay_bias = head_parameter(arguments[5], arguments[4], heads);
  if (!goes_with(qkv, qkv, {batch, tokens, 2 * key_heads * key_size + heads * value_size}) ||
      !is_state(state, at::kFloat, {batch, heads, key_size, value_size}) ||
      !goes_with(decay, qkv, decay.sizes()) || !goes_with(strength, qkv, decay.sizes()) ||
      !log_rate.defined() || !decay_bias.defined()) {
    return {};
  }
  const std::optional<int64_t> counted = counted_tokens(arguments[6], tokens);
  if (!counted) return {};

  const FloatRows rows(qkv), decays(decay), strengths(strength);
  at::Tensor out = empty_rows(decay.sizes(), value_size, qkv.scalar_type());
  gated_delta({rows.rows(), static_cast<float*>(state.mutable_data_ptr()), decays.rows(),
               strengths.rows(), log_rate.const_data_ptr(), decay_bias.const_data_ptr(), group,
               key_size, value_size, *float_type(qkv.scalar_type()),
               *float_type(log_rate.scalar_type()), out.mutable_data_ptr(), *counted},
              torch_threads());
  return out;
}

// x, state, time_step, inward, outward, log_rate, step_bias, skip
inline at::Tensor state_space_step_op(Arguments arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const at::Tensor& state = arguments[1].toTensor();
  const at::Tensor& time_step = arguments[2].toTensor();
  const at::Tensor& inward = arguments[3].toTensor();
  const at::Tensor& outward = arguments[4].toTensor();
  if (!is_float_rows(x) || !is_float_rows(inward)) return {};
  if (!is_dense_cpu(state) || state.dim() != 4) return {};
  const int64_t batch = state.size(0), heads = state.size(1), head_size = state.size(2);
  const int64_t size = state.size(3), groups = size ? inward.size(-1) / size : 0;
  if (heads == 0 || head_size == 0 || groups == 0 || heads % groups != 0) return {};
  const at::Tensor log_rate = head_parameter(arguments[5], arguments[5], heads);
  const at::Tensor step_bias = head_parameter(arguments[6], arguments[5], heads);
  const at::Tensor skip = head_parameter(arguments[7], arguments[5], heads);
  if (!is_state(state, at::kFloat, state.sizes()) || !goes_with(x, x, {batch, heads * head_size}) ||
      !goes_with(time_step, x, {batch, heads}) || !goes_with(inward, x, {batch, groups * size}) ||
      !goes_with(outward, x, inward.sizes()) || !log_rate.defined() || !step_bias.defined() ||
      !skip.defined()) {
    return {};
  }

  const FloatRows rows(x), time_steps(time_step), inwards(inward), outwards(outward);
  at::Tensor out = at::detail::empty_cpu(x.sizes(), x.scalar_type());
  state_space_step(
      {rows.rows(), static_cast<float*>(state.mutable_data_ptr()), time_steps.rows(),
       inwards.rows(), outwards.rows(), log_rate.const_data_ptr(), step_bias.const_data_ptr(),
       skip.const_data_ptr(), heads, head_size, size, heads / groups, *float_type(x.scalar_type()),
       *float_type(log_rate.scalar_type()), out.mutable_data_ptr()},
      torch_threads());
  return out;
}

const Operator<short_conv_op> kShortConv("_short_conv");
const Operator<gated_norm_op> kGatedNorm("_gated_norm");
const Operator<gated_delta_op> kGatedDelta("_gated_delta");
const Operator<state_space_step_op> kStateSpaceStep("_state_space_step");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
