// Queries that share a key head, and their online softmax.
#pragma once

#include <cfloat>
#include <cmath>

#include "../parallel.h"
#include "products.h"
#include "unwrapped.h"

namespace metalq::kv {

constexpr int kBlockRows = 64;
// Positions that are scored before their values are read.
constexpr int kChunk = 64;
// Few enough to stay in the first-level cache.
constexpr int kDecodedRows = 32;

// A key head's rows are its query heads for the first token, then for the second, and so on.
struct RowRange {
  int64_t batch;
  int64_t head;
  int64_t first;
  int count;
};

// The total of a row's weights, each of which is e^(score - largest).
struct Softmax {
  float largest;
  float total;
};

class QueryBlock {
 public:
  QueryBlock(const AttentionArgs& args, const NibbleDecoder& nibbles, RowRange rows)
      : args_(args),
        cache_(args.cache),
        nibbles_(nibbles),
        rows_(rows),
        size_(cache_.size),
        group_(args.queries.sizes[1] / cache_.heads),
        window_(args.window ? std::min(args.window, cache_.length) : cache_.length),
        queries_(rows.count * size_),
        sums_(rows.count * size_),
        weights_(rows.count * kChunk),
        decoded_(kDecodedRows * size_) {
    for (int row = 0; row < rows.count; ++row) load_query(row, sums_.data() + row * size_);
    rotate(sums_.data(), rows.count, cache_.rotation, size_, queries_.data());
    std::fill_n(sums_.data(), rows.count * size_, 0.0f);
  }

  // Attends to one of `pieces` equal parts of the positions that the rows see, from `first` on.
  void attend(int64_t piece, int64_t pieces, int64_t first) {
    const int64_t oldest = std::max(first, states_[0].position + 1 - window_);
    const int64_t seen = states_[rows_.count - 1].position + 1 - oldest;
    const int64_t step = divide_up(seen, pieces * kChunk) * kChunk;
    const int64_t end = oldest + std::min(seen, (piece + 1) * step);
    for (int64_t position = oldest + std::min(seen, piece * step); position < end;
         position += kChunk) {
      attend_to_chunk(position, std::min<int64_t>(kChunk, end - position));
    }
  }

  void save(Softmax* softmaxes, float* sums) const {
    for (int row = 0; row < rows_.count; ++row)
      softmaxes[row] = {states_[row].largest, sum_of_lanes(states_[row].totals)};
    std::copy_n(sums_.data(), rows_.count * size_, sums);
  }

  void forget() {
    std::fill_n(sums_.data(), rows_.count * size_, 0.0f);
    for (int row = 0; row < rows_.count; ++row) {
      states_[row].largest = -FLT_MAX;
      states_[row].totals = Floats{};
    }
  }

  // Adds what a piece saved.
  void merge(const Softmax* softmaxes, const float* sums) {
    for (int row = 0; row < rows_.count; ++row) {
      const float weight = admit(row, softmaxes[row]);
      for (int64_t i = row * size_; i < (row + 1) * size_; i += kLanes) {
        float* own = sums_.data() + i;
        simd::store(own, multiply_add(splat(weight), simd::load<Floats>(sums + i),
                                      simd::load<Floats>(own)));
      }
    }
  }

  void write_result() {
    for (int row = 0; row < rows_.count; ++row) {
      if (args_.sinks)
        admit(
            row,
            {load_floats(element(args_.sinks, args_.type, query_head(row)), args_.type, 1)[0], 1});
      const float total = sum_of_lanes(states_[row].totals);
      scale_sums(row, total == 0 ? 1 : 1 / total);
    }
    float* results = queries_.data();
    rotate(sums_.data(), rows_.count, cache_.rotation + size_ * size_, size_, results);
    const int64_t heads = args_.queries.sizes[1], tokens = args_.queries.sizes[2];
    for (int row = 0; row < rows_.count; ++row) {
      const int64_t index = (rows_.batch * tokens + token(row)) * heads + query_head(row);
      convert(results + row * size_, FloatType::kFloat32,
              element(args_.out, args_.type, index * size_), args_.type, size_);
    }
  }

 private:
  struct RowState {
    Floats totals;
    float largest;
    float offset;  // the query's product with the mean key
    int64_t position;
  };

  int64_t own_head() const { return rows_.batch * cache_.heads + rows_.head; }
  int64_t token(int row) const { return (rows_.first + row) / group_; }
  int64_t query_head(int row) const { return rows_.head * group_ + (rows_.first + row) % group_; }

  void load_query(int row, float* target) {
    const void* query = row_of(args_.queries, args_.type, rows_.batch, query_head(row), token(row));
    const float* mean = cache_.key_mean + own_head() * size_;
    const float* gain = cache_.key_gain + own_head() * size_;
    Floats offsets{};
    for (int64_t i = 0; i < size_; i += kLanes) {
      const Floats values = load_floats(element(query, args_.type, i), args_.type);
      offsets = multiply_add(values, simd::load<Floats>(mean + i), offsets);
      simd::store(target + i, values / simd::load<Floats>(gain + i));
    }
    states_[row] = {Floats{}, -FLT_MAX, sum_of_lanes(offsets),
                    cache_.length - args_.queries.sizes[2] + token(row)};
  }

  void scale_sums(int row, float factor) {
    float* sums = sums_.data() + row * size_;
    for (int64_t i = 0; i < size_; i += kLanes)
      simd::store(sums + i, simd::load<Floats>(sums + i) * factor);
  }

  METALQ_OUTLINE void raise_largest(int row, float score) {
    RowState& state = states_[row];
    if (!(score > state.largest)) return;
    const float fade = exponential(state.largest - score);
    state.largest = score;
    state.totals *= fade;
    scale_sums(row, fade);
  }

  // Adds to a row's total, and returns the factor that brings `other` to the row's own scale.
  METALQ_OUTLINE float admit(int row, Softmax other) {
    raise_largest(row, other.largest);
    const float weight = exponential(other.largest - states_[row].largest);
    states_[row].totals[0] += weight * other.total;
    return weight;
  }

  // A single tile widens bytes as it goes. Otherwise the tiles share a decoded copy.
  template <class Use>
  void with_levels(const Unwrapped& rows, int64_t row_bytes, int first, int count, Use use) {
    const uint8_t* codes = rows.data() + first * row_bytes;
    if (row_bytes < size_) {
      nibbles_.decode(codes, count, decoded_.data());
    } else if (rows_.count > kTileRows) {
      decode_bytes(codes, count * size_, decoded_.data());
    } else {
      return use(ByteLevels{codes, size_});
    }
    use(FloatLevels{decoded_.data(), size_});
  }

  void attend_to_chunk(int64_t position, int count) {
    const auto rows_of = [&](const void* rings, int64_t row_bytes) {
      return Unwrapped(rings, own_head(), cache_.capacity, row_bytes, position % cache_.capacity,
                       count);
    };
    const int64_t key_bytes = cache_.keys.row_bytes, value_bytes = cache_.values.row_bytes;
    const Unwrapped key_rows = rows_of(cache_.keys.data, key_bytes);
    const Unwrapped value_rows = rows_of(cache_.values.data, value_bytes);
    const Unwrapped scale_rows = rows_of(cache_.scales, 2 * sizeof(float));
    const float* scales = reinterpret_cast<const float*>(scale_rows.data());
    float key_scales[kChunk], value_scales[kChunk];
    int padding = 0;
    for (int i = 0; i < kChunk; ++i) {
      // What fills the last vector counts as padding.
      key_scales[i] = i < count ? scales[2 * i] : -1;
      value_scales[i] = i < count ? scales[2 * i + 1] : 0;
      padding += key_scales[i] < 0;
    }
    if (padding == kChunk) return;

    float* weights = weights_.data();
    for (int first = 0; first < count; first += kLanes) {
      const auto fetch = [&](const void* rows, int64_t row_bytes, int ahead) {
        prefetch(rows, (first + ahead) * row_bytes, kLanes * row_bytes);
      };
      fetch(key_rows.data(), key_bytes, kChunk);
      fetch(scales, 2 * sizeof(float), kChunk);
      fetch(value_rows.data(), value_bytes, 0);
      const int keys = std::min(kLanes, count - first);
      with_levels(key_rows, key_bytes, first, keys, [&](const auto& levels) {
        dot_rows(queries_.data(), rows_.count, levels, keys, size_, weights + first, kChunk);
      });
    }
    for (int row = 0; row < rows_.count; ++row)
      weigh(row, position, count, key_scales, value_scales);
    for (int first = 0; first < count; first += kDecodedRows) {
      const int values = std::min(kDecodedRows, count - first);
      with_levels(value_rows, value_bytes, first, values, [&](const auto& levels) {
        mix_rows({weights + first, kChunk, values}, rows_.count, levels, size_, sums_.data());
      });
    }
  }

  // Turns a row's products with the keys' levels into the weights of the values' levels.
  void weigh(
      int row, int64_t position, int count, const float* key_scales, const float* value_scales) {
    RowState& state = states_[row];
    float* weights = weights_.data() + row * kChunk;
    const int64_t ahead = state.position - position;
    const int32_t newest = std::clamp<int64_t>(ahead, -1, kChunk);
    const int32_t too_old = std::clamp<int64_t>(std::max<int64_t>(ahead, 0) - window_, -1, kChunk);
    const float scale = args_.scale, softcap = args_.softcap, offset = state.offset;

    Ints hidden[kChunk / kLanes];
    Floats peaks = splat(-INFINITY);
    NO_UNROLL for (int i = 0; i < count; i += kLanes) {
      const Floats key_scale = simd::load<Floats>(key_scales + i);
      Floats scores =
          multiply_add(simd::load<Floats>(weights + i), key_scale, splat(offset)) * scale;
      if (softcap != 0) scores = hyperbolic_tangent(scores / softcap) * softcap;
      const Ints index = simd::lane_numbers() + i;
      hidden[i / kLanes] = (index > newest) | (index <= too_old) | (key_scale < 0.0f);
      scores = choose(hidden[i / kLanes], splat(-INFINITY), scores);
      peaks = larger(peaks, scores);
      simd::store(weights + i, scores);
    }
    raise_largest(row, largest_lane(peaks));

    const float largest = state.largest;
    Floats totals{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats weight = Exponential(simd::load<Floats>(weights + i) - largest).value();
      totals += weight;
      // A hidden value's scale may be NaN.
      const Floats scaled = weight * simd::load<Floats>(value_scales + i);
      simd::store(weights + i, choose(hidden[i / kLanes], Floats{}, scaled));
    }
    state.totals += totals;
  }

  const AttentionArgs& args_;
  const PackedCache& cache_;
  const NibbleDecoder& nibbles_;
  RowRange rows_;
  int64_t size_;
  int64_t group_;
  int64_t window_;
  RowState states_[kBlockRows];
  FloatScratch queries_;  // [rows, size], rotated
  FloatScratch sums_;     // alike
  FloatScratch weights_;  // [rows, kChunk]
  FloatScratch decoded_;  // [kDecodedRows, size]
};

}  // namespace metalq::kv
