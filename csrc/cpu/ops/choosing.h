// Chooses each sequence's next token. _ops/choosing.py says what the choice is, and
// shaders/draw_token.metal how it is found without a sort.
#pragma once

#include "../kernels.h"

namespace metalq {

constexpr int64_t kLargestVocabulary = 1 << 20;

struct Sampling {
  double temperature;  // positive and finite
  int64_t top_k;       // 0 for none
  double top_p;
  double min_p;
};

struct ChooseArgs {
  const void* logits;
  FloatType type;
  int64_t rows;
  int64_t vocabulary;  // from 1 to kLargestVocabulary
  int64_t stride;      // in values
  int64_t* chosen;     // [2, rows]: the tokens, and whether each sequence has ended
  const int64_t* ends;
  int64_t end_count;
  int64_t padding;     // negative for none
  const float* noise;  // [rows, vocabulary], or null to choose greedily
  Sampling sampling;
};

void choose_tokens(const ChooseArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_CHOOSING_KERNELS

#include <cfloat>
#include <cmath>
#include <functional>
#include <vector>

#include "../cache/lane_math.h"
#include "../parallel.h"

namespace metalq {
namespace {

constexpr int64_t kNoToken = -1;
constexpr int64_t kBlockTokens = 256;
constexpr float kLeastNoise = 1e-30f;
// The rejections after which the search for top-p's boundary bisects too.
constexpr int kPatience = 8;

// A place in the order of tokens: by logit, and then by number.
struct Rank {
  static constexpr uint32_t kKeyOfZero = 0x80000000;

  uint64_t bits;

  static Rank of(float logit, uint32_t token) {
    const auto word = simd::load<uint32_t>(&logit);
    return {uint64_t{word < kKeyOfZero ? word + kKeyOfZero : -word} << 32 | token};
  }
  float logit() const {
    const uint32_t key = bits >> 32, word = key >= kKeyOfZero ? key - kKeyOfZero : -key;
    return simd::load<float>(&word);
  }
  uint32_t token() const { return static_cast<uint32_t>(bits); }
  Rank next() const { return {bits + 1}; }
};

// Moves the k highest to the front.
float kth_highest(std::vector<float>& values, int64_t k) {
  std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater<>());
  return values[k - 1];
}

// One sequence's logits, with the maximum of each block, so that most blocks are read only once.
template <FloatType kType>
class LogitRow {
 public:
  LogitRow(const void* logits, int64_t count)
      : logits_(logits), count_(count), maxima_(divide_up(count, kBlockTokens)) {
    Ints nans{};
    for (size_t block = 0; block < maxima_.size(); ++block) {
      Floats highest = simd::splat(-INFINITY);
      read_block(block, [&](Floats values, int64_t, int) {
        highest = kv::larger(highest, values);
        nans |= values != values;
      });
      maxima_[block] = kv::largest_lane(highest);
      top_ = std::max(top_, maxima_[block]);
    }
    for (int lane = 0; lane < kLanes; ++lane) has_nan_ |= nans[lane] != 0;
  }

  int64_t highest_token() const {
    const int64_t block = std::find(maxima_.begin(), maxima_.end(), top_) - maxima_.begin();
    int64_t token = has_nan_ ? 0 : block * kBlockTokens;
    while (token + 1 < count_ && (has_nan_ ? !std::isnan(at(token)) : at(token) != top_)) ++token;
    return token;
  }

  int64_t draw(const float* noise, const Sampling& sampling) const {
    if (has_nan_ || !std::isfinite(top_)) return kNoToken;
    const float coldness = std::clamp<double>(1 / sampling.temperature, FLT_MIN, FLT_MAX);
    const float least = least_of_top_k(sampling.top_k);
    const double likely = top_ + sampling.temperature * std::log(sampling.min_p);

    // Every rank below `low` is filtered, and every rank from `high` up is kept.
    Rank low = Rank::of(std::max<double>(least, likely), 0), high = low;
    // Top-p keeps a token if the mass above it is less than this.
    double limit = sampling.top_p;
    if (limit < 1) {
      limit *= mass_from(Rank::of(least, 0), coldness);
      high = Rank::of(top_, UINT32_MAX);
    }
    Rank fastest = fastest_from(low, coldness, noise);
    for (int turn = 0; fastest.bits < high.bits; ++turn) {
      const uint64_t middle = low.bits + (high.bits - low.bits) / 2;
      const Rank probe{turn < kPatience ? fastest.bits : std::max(fastest.bits, middle)};
      const double above = mass_from(probe.next(), coldness);
      if (above > 0 && above >= limit) {
        low = probe.next();
        fastest = fastest_from(low, coldness, noise);
      } else {
        high = probe;
      }
    }
    return fastest.token();
  }

 private:
  float at(int64_t token) const { return load_floats(element(logits_, kType, token), kType, 1)[0]; }

  // Calls body(logits, first token, lanes) for each vector. Lanes past the end hold -inf.
  template <class Body>
  METALQ_INLINE void read_block(int64_t block, Body body) const {
    const int64_t end = std::min((block + 1) * kBlockTokens, count_);
    int64_t first = block * kBlockTokens;
    for (; first + kLanes <= end; first += kLanes) {
      body(load_floats(element(logits_, kType, first), kType), first, kLanes);
    }
    if (const int lanes = end - first; lanes > 0) {
      const Floats last = load_floats(element(logits_, kType, first), kType, lanes);
      body(simd::lane_numbers() < lanes ? last : simd::splat(-INFINITY), first, lanes);
    }
  }

  // Each token's probability relative to the highest, or zero if it ranks below `from`.
  METALQ_INLINE Floats weights(Floats logits, int64_t first, Rank from, float coldness) const {
    const Words tokens = Words(simd::lane_numbers()) + static_cast<uint32_t>(first);
    const Floats least = simd::splat(from.logit());
    const Floats all = kv::Exponential((logits - top_) * coldness).value();
    const Floats tied = tokens >= from.token() ? all : Floats{};
    return logits > least ? all : logits == least ? tied : Floats{};
  }

  // It is finite, even if fewer than k logits are.
  float least_of_top_k(int64_t k) const {
    float least = -FLT_MAX;
    if (k == 0 || k >= count_) return least;
    // At least k tokens reach the k-th highest of the blocks' maxima, and about k blocks do.
    std::vector<float> values = maxima_;
    if (k <= static_cast<int64_t>(values.size())) least = std::max(least, kth_highest(values, k));
    values.clear();
    for (size_t block = 0; block < maxima_.size(); ++block) {
      if (maxima_[block] < least) continue;
      read_block(block, [&](Floats logits, int64_t, int) {
        for (int lane = 0; lane < kLanes; ++lane) {
          if (const float logit = logits[lane]; logit > least) values.push_back(logit);
        }
      });
      if (static_cast<int64_t>(values.size()) >= 2 * k) {
        least = kth_highest(values, k);
        values.resize(k);
      }
    }
    return k <= static_cast<int64_t>(values.size()) ? kth_highest(values, k) : least;
  }

  double mass_from(Rank from, float coldness) const {
    double mass = 0;
    for (size_t block = 0; block < maxima_.size(); ++block) {
      if (maxima_[block] < from.logit()) continue;
      Floats own{};
      read_block(block, [&](Floats logits, int64_t first, int) {
        own += weights(logits, first, from, coldness);
      });
      mass += kv::sum_of_lanes(own);
    }
    return mass;
  }

  // The speed of the block's highest logit on its least noise. It rules out most blocks.
  float speed_limit(int64_t block, float coldness, const float* noise) const {
    Floats negated = simd::splat(-INFINITY);
    read_block(block, [&](Floats, int64_t first, int lanes) {
      negated = kv::larger(negated, -load_floats(noise + first, FloatType::kFloat32, lanes));
    });
    return kv::exponential((maxima_[block] - top_) * coldness) /
           std::max(kLeastNoise, -kv::largest_lane(negated));
  }

  Rank fastest_from(Rank from, float coldness, const float* noise) const {
    Floats speeds{};
    Ints tokens{};
    float record = 0;
    for (size_t block = 0; block < maxima_.size(); ++block) {
      if (maxima_[block] < from.logit()) continue;
      if (speed_limit(block, coldness, noise) < record) continue;
      read_block(block, [&](Floats logits, int64_t first, int lanes) {
        const Floats draws = load_floats(noise + first, FloatType::kFloat32, lanes);
        const Floats speed =
            weights(logits, first, from, coldness) / kv::larger(simd::splat(kLeastNoise), draws);
        tokens = speed > speeds ? simd::lane_numbers() + static_cast<int32_t>(first) : tokens;
        speeds = kv::larger(speeds, speed);
      });
      record = kv::largest_lane(speeds);
    }
    // Only infinite noise leaves every speed at zero. This rank ends the search.
    if (record == 0) return Rank::of(INFINITY, highest_token());
    int32_t token = INT32_MAX;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (speeds[lane] == record) token = std::min(token, tokens[lane]);
    }
    return Rank::of(at(token), token);
  }

  const void* logits_;
  int64_t count_;
  std::vector<float> maxima_;
  float top_ = -INFINITY;
  bool has_nan_ = false;
};

template <FloatType kType>
int64_t token_of(const ChooseArgs& args, int64_t row) {
  const LogitRow<kType> logits(element(args.logits, kType, row * args.stride), args.vocabulary);
  if (!args.noise) return logits.highest_token();
  return logits.draw(args.noise + row * args.vocabulary, args.sampling);
}

}  // namespace

void choose_tokens(const ChooseArgs& args, ThreadPool pool) {
  const auto find = args.type == FloatType::kFloat32   ? token_of<FloatType::kFloat32>
                    : args.type == FloatType::kFloat16 ? token_of<FloatType::kFloat16>
                                                       : token_of<FloatType::kBFloat16>;
  parallel_for(pool, args.rows, args.vocabulary / 4, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t token = find(args, row);
      const bool had_ended = args.chosen[args.rows + row] != 0, has_failed = token == kNoToken;
      const bool is_end = std::count(args.ends, args.ends + args.end_count, token) > 0;
      args.chosen[row] = had_ended && args.padding >= 0 && !has_failed ? args.padding : token;
      args.chosen[args.rows + row] = had_ended || has_failed || is_end;
    }
  });
}

}  // namespace metalq

#endif  // METALQ_CHOOSING_KERNELS

#ifdef METALQ_WITH_TORCH

#include <cmath>

#include "../tensors.h"

namespace metalq {

inline bool is_valid(const Sampling& sampling) {
  const auto is_share = [](double share) { return share >= 0 && share <= 1; };
  return sampling.temperature > 0 && std::isfinite(sampling.temperature) && sampling.top_k >= 0 &&
         is_share(sampling.top_p) && is_share(sampling.min_p);
}

// logits, chosen, ends, padding, noise, temperature, top_k, top_p, min_p
inline at::Tensor choose_op(Arguments arguments) {
  const at::Tensor& logits = arguments[0].toTensor();
  const at::Tensor& chosen = arguments[1].toTensor();
  if (!is_float_rows(logits) || logits.dim() != 2) return {};
  const int64_t rows = logits.size(0), vocabulary = logits.size(1);
  if (vocabulary == 0 || vocabulary > kLargestVocabulary) return {};
  if (!is_array(chosen, at::kLong, {2, rows}) || !chosen.is_contiguous()) return {};

  at::Tensor ends, noise;
  const Sampling sampling{arguments[5].toDouble(), arguments[6].toInt(), arguments[7].toDouble(),
                          arguments[8].toDouble()};
  if (!arguments[2].isNone()) {
    const at::Tensor& given = arguments[2].toTensor();
    if (!is_array(given, at::kLong, {std::max<int64_t>(1, given.numel())})) return {};
    ends = given.contiguous();
  }
  if (!arguments[4].isNone()) {
    const at::Tensor& given = arguments[4].toTensor();
    if (!is_array(given, at::kFloat, logits.sizes()) || !is_valid(sampling)) return {};
    noise = given.contiguous();
  }

  const FloatRows dense(logits);
  choose_tokens({dense.rows().data, *float_type(logits.scalar_type()), rows, vocabulary,
                 dense.rows().strides[0], static_cast<int64_t*>(chosen.mutable_data_ptr()),
                 static_cast<const int64_t*>(data_or_null(ends)), ends.defined() ? ends.numel() : 0,
                 arguments[3].toInt(), static_cast<const float*>(data_or_null(noise)), sampling},
                torch_threads());
  return at::detail::empty_cpu({0}, at::kLong);
}

const Operator<choose_op> kChoose("_choose");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
