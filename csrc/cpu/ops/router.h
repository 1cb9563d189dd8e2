// A router's choice of experts: the top k of each token's logits, and their weights.
#pragma once

#include "../kernels.h"

namespace metalq {

enum class RouterScoring { kNone, kSoftmax, kSigmoid };

// A value for each expert.
struct ByExpert {
  const void* values;  // or null
  FloatType type;
};

// As in _ops/router.py.
constexpr int64_t kMostGroups = 32;

struct RouteArgs {
  const void* logits;  // [tokens, experts]
  FloatType logits_type;
  int64_t tokens;
  int64_t experts;
  int64_t top_k;  // from 1 to `experts`
  RouterScoring scoring;
  bool normalize;
  int64_t* ids;  // [tokens, top_k]
  FloatType out_type;
  void* out;       // [tokens, top_k]
  ByExpert bias;   // only with sigmoid scoring
  int64_t groups;  // more than one only with a bias or a softmax
  int64_t top_groups;
  float eps;
  ByExpert expert_scales;
  float scale;
};

void route(const RouteArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_ROUTER_KERNELS

#include <algorithm>
#include <cmath>

#include "../cache/lane_math.h"
#include "../float_io.h"
#include "../parallel.h"

namespace metalq {
namespace {

// Below every logit's key.
constexpr int32_t kNoKey = INT32_MIN;

// Keys order logits as torch does: NaN is the largest, and the two zeros are equal.
METALQ_INLINE Ints keys_of(Floats logits) {
  const Ints sizes = Ints(logits) & INT32_MAX;
  return sizes > 0x7F800000 ? simd::splat(INT32_MAX) : Ints(logits) < 0 ? -sizes : sizes;
}

// The first of the largest keys, which then leaves the contest.
int32_t take_largest(Ints* keys, int64_t vectors) {
  Ints largest = keys[0], places = {};
  for (int32_t i = 1; i < vectors; ++i) {
    const Ints is_larger = keys[i] > largest;
    largest = is_larger ? keys[i] : largest;
    places = is_larger ? simd::splat(i) : places;
  }
  const Ints ids = places * kLanes + simd::lane_numbers();
  int64_t best = INT64_MIN;
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    best = std::max(best, largest[lane] * (int64_t{1} << 32) + (INT32_MAX - ids[lane]));
  const int32_t id = INT32_MAX - static_cast<int32_t>(best & INT32_MAX);
  // A whole vector is stored, since the next round could not forward a narrower store to its load.
  Ints& holder = keys[id / kLanes];
  holder = simd::lane_numbers() == id % kLanes ? simd::splat(kNoKey) : holder;
  return id;
}

// The largest logit keeps a score in range, where a division will cancel the factor.
float score_of(float logit, float largest, const RouteArgs& args) {
  if (args.scoring == RouterScoring::kNone) return logit;
  if (args.scoring == RouterScoring::kSoftmax) return std::exp(logit - largest);
  const float shift = args.normalize && largest < 0 ? largest : 0;
  return 1 / (std::exp(shift) + std::exp(shift - logit));
}

// Experts outside the best groups drop to minus infinity. A group scores its best or, with a bias,
// the sum of its best two.
void keep_best_groups(const RouteArgs& args, float* merits) {
  const int64_t size = args.experts / args.groups;
  const auto beats = [](float a, float b) { return a > b || (std::isnan(a) && !std::isnan(b)); };
  float sums[kMostGroups];
  for (int64_t group = 0; group < args.groups; ++group) {
    float best = -INFINITY, second = -INFINITY;
    for (int64_t i = group * size; i < (group + 1) * size; ++i) {
      if (beats(merits[i], second)) second = merits[i];
      if (beats(second, best)) std::swap(best, second);
    }
    sums[group] = args.bias.values ? best + second : best;
  }
  for (int64_t group = 0; group < args.groups; ++group) {
    int64_t rank = 0;
    for (int64_t other = 0; other < args.groups; ++other) {
      rank += other < group ? !beats(sums[group], sums[other]) : beats(sums[other], sums[group]);
    }
    if (rank >= args.top_groups) std::fill_n(merits + group * size, size, -INFINITY);
  }
}

float value_at(const void* values, FloatType type, int64_t index) {
  return load_floats(element(values, type, index), type, 1)[0];
}

float sigmoid(float logit) {
  return 1 / (1 + std::exp(-logit));
}

// What a router with a bias or with groups chooses by.
void find_merits(const RouteArgs& args, const void* logits, float* merits) {
  convert(logits, args.logits_type, merits, FloatType::kFloat32, args.experts);
  if (args.bias.values) {
    Scratch<float, 4096> biases(args.experts);
    convert(args.bias.values, args.bias.type, biases.data(), FloatType::kFloat32, args.experts);
    for (int64_t i = 0; i < args.experts; ++i) merits[i] = sigmoid(merits[i]) + biases[i];
  }
  if (args.top_groups < args.groups) keep_best_groups(args, merits);
}

void route_token(const RouteArgs& args, int64_t token) {
  const FloatType type = args.logits_type;
  const int64_t vectors = divide_up(args.experts, kLanes), top_k = args.top_k;
  Scratch<Floats, 4096> logits(vectors);
  Scratch<Ints, 4096> keys(vectors);
  const void* row = element(args.logits, type, token * args.experts);
  const bool is_biased = args.bias.values != nullptr;
  const bool by_merit = is_biased || args.top_groups < args.groups;
  Scratch<float, 4096> merits(by_merit ? args.experts : 0);
  if (by_merit) find_merits(args, row, merits.data());
  for_each_vector(args.experts, [&](int64_t i, int lanes) {
    const Floats values = load_floats(element(row, type, i), type, lanes);
    const Floats ranked = by_merit ? load_floats(&merits[i], FloatType::kFloat32, lanes) : values;
    const Ints is_real = simd::lane_numbers() < lanes;
    logits[i / kLanes] = is_real ? values : simd::splat(-INFINITY);
    keys[i / kLanes] = is_real ? keys_of(ranked) : simd::splat(kNoKey);
  });

  Scratch<float, 4096> scores(top_k);
  float largest = 0;
  double chosen_sum = 0;
  for (int64_t rank = 0; rank < top_k; ++rank) {
    const int32_t id = take_largest(keys.data(), vectors);
    const float logit = by_merit && !is_biased ? merits[id] : logits[id / kLanes][id % kLanes];
    if (rank == 0) largest = logit;
    args.ids[token * top_k + rank] = id;
    chosen_sum += scores[rank] = is_biased ? sigmoid(logit) : score_of(logit, largest, args);
    if (const auto [scales, scales_type] = args.expert_scales; scales) {
      scores[rank] *= value_at(scales, scales_type, id);
    }
  }

  float total = args.normalize ? static_cast<float>(chosen_sum) + args.eps : 1;
  if (args.scoring == RouterScoring::kSoftmax && !args.normalize) {
    Floats sums = {};
    for (int64_t i = 0; i < vectors; ++i) sums += kv::Exponential(logits[i] - largest).value();
    total = kv::sum_of_lanes(sums);
  }
  for_each_vector(top_k, [&](int64_t i, int lanes) {
    const Floats weights = load_floats(&scores[i], FloatType::kFloat32, lanes) / total * args.scale;
    store_floats(element(args.out, args.out_type, token * top_k + i), args.out_type, weights,
                 lanes);
  });
}

}  // namespace

void route(const RouteArgs& args, ThreadPool pool) {
  const int64_t token_cycles = args.top_k * (2 * args.experts / kLanes + 60);
  parallel_for(pool, args.tokens, token_cycles, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) route_token(args, token);
  });
}

}  // namespace metalq

#endif  // METALQ_ROUTER_KERNELS

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"
#include "experts.h"

namespace metalq {

inline std::optional<RouterScoring> router_scoring_named(std::string_view name) {
  if (name == "none") return RouterScoring::kNone;
  if (name == "softmax") return RouterScoring::kSoftmax;
  if (name == "sigmoid") return RouterScoring::kSigmoid;
  return std::nullopt;
}

// Makes an optional operand dense. False unless it has a float for each expert.
inline bool take_by_expert(const c10::IValue& argument, int64_t experts, at::Tensor& operand) {
  if (argument.isNone()) return true;
  const at::Tensor& given = argument.toTensor();
  if (!is_float_rows(given) || given.dim() != 1 || given.size(0) != experts) return false;
  operand = given.contiguous();
  return true;
}

inline ByExpert by_expert(const at::Tensor& operand) {
  if (!operand.defined()) return {};
  return {operand.const_data_ptr(), *float_type(operand.scalar_type())};
}

// logits, ids, scoring, normalize, dtype, bias, groups, top_groups, eps, expert_scales, scale
inline at::Tensor route_op(Arguments arguments) {
  const at::Tensor& logits = arguments[0].toTensor();
  const at::Tensor& ids = arguments[1].toTensor();
  const auto scoring = router_scoring_named(arguments[2].toStringRef());
  const at::ScalarType dtype = arguments[4].toScalarType();
  if (!scoring || !float_type(dtype) || !is_float_rows(logits) || logits.dim() != 2) return {};
  if (!is_dense_cpu(ids) || ids.dim() != 2 || !ids.is_contiguous()) return {};
  const int64_t tokens = logits.size(0), experts = logits.size(1), top_k = ids.size(1);
  if (!is_array(ids, at::kLong, {tokens, top_k})) return {};
  if (top_k < 1 || top_k > experts || experts > kMostExperts) return {};
  at::Tensor bias, scales;
  if (!take_by_expert(arguments[5], experts, bias)) return {};
  if (!take_by_expert(arguments[9], experts, scales)) return {};
  const int64_t groups = arguments[6].toInt(), top_groups = arguments[7].toInt();
  const auto real = [&](int i) { return static_cast<float>(arguments[i].toDouble()); };
  if (top_groups < 1 || top_groups > groups || groups > kMostGroups) return {};
  if (groups > 1 && (groups >= experts || experts % groups != 0)) return {};
  if (bias.defined() ? scoring != RouterScoring::kSigmoid : real(8) != 0) return {};
  if (groups > 1 && !bias.defined() && scoring != RouterScoring::kSoftmax) return {};

  const at::Tensor rows = logits.contiguous();
  at::Tensor out = at::detail::empty_cpu(ids.sizes(), dtype);
  route({rows.const_data_ptr(), *float_type(rows.scalar_type()), tokens, experts, top_k, *scoring,
         arguments[3].toBool(), static_cast<int64_t*>(ids.mutable_data_ptr()), *float_type(dtype),
         out.mutable_data_ptr(), by_expert(bias), groups, top_groups, real(8), by_expert(scales),
         real(10)},
        torch_threads());
  return out;
}

const Operator<route_op> kRoute("_route");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
