// Attention over a float cache. _ops/float_attention.py says what it computes.
#pragma once

#include "../kernels.h"

namespace metalq {

// The length fits: the cache and `keep` hold every position that the tokens see.
struct FloatAttentionArgs {
  FloatType type;
  int64_t key_heads;
  int64_t capacity;
  int64_t key_size;
  int64_t value_size;
  StridedRows queries;  // [batch, heads, tokens] rows, and at least one
  void* key_cache;      // [batch, key_heads, capacity, key_size]
  void* value_cache;    // [batch, key_heads, capacity, value_size]
  int64_t length;
  const bool* keep;  // [batch, positions]
  int64_t positions;
  float scale;
  int64_t window;      // 0 for none
  float softcap;       // 0 for none
  const void* sinks;   // [heads], or null
  StridedRows keys;    // [batch, key_heads, tokens] rows, with null data if the cache has them
  StridedRows values;  // alike
  const void* cos;     // [tokens, rotated] for each sequence, `angles_stride` apart
  const void* sin;     // alike
  int64_t rotated;     // 0 for none
  int64_t angles_stride;
  Norm query_norm;  // with a null weight for none
  Norm key_norm;    // alike
  Norm value_norm;  // alike
  void* out;        // [batch, tokens, heads, value_size]
};

// These repeat _ops/float_attention.py.
constexpr int64_t kFloatHeadStep = 8;
constexpr int64_t kLargestFloatHead = 512;

void float_attention(const FloatAttentionArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_FLOAT_ATTENTION_KERNELS

#include <atomic>
#include <limits>

#include "../cache/products.h"
#include "../cache/unwrapped.h"
#include "../norm.h"
#include "../parallel.h"

namespace metalq {
namespace {

using namespace kv;

constexpr FloatType kFloat = FloatType::kFloat32;
// Positions that are scored before their values are mixed.
constexpr int64_t kBlockPositions = 64;
// A sequence is split until there are this many tasks, whatever the number of threads.
constexpr int64_t kEnoughTasks = 40;
constexpr int64_t kShortestPiece = 48;
// A task takes as many tokens as have this many queries for a key head.
constexpr int64_t kTaskQueries = 96;
// From this many queries, transposing the keys costs less than summing each product's lanes.
constexpr int kQueriesWorthTransposing = 8;
// Below any score, but finite, so that a piece which sees nothing has weights of zero.
constexpr float kNoScore = -3e38f;
constexpr float kHidden = -std::numeric_limits<float>::infinity();

// The products take rows of whole steps.
constexpr int64_t padded(int64_t size) {
  return divide_up(size, kHeadSizeStep) * kHeadSizeStep;
}

// A query's softmax so far. Its weighted values are kept beside it.
struct Softmax {
  float largest = kNoScore;
  float total = 0;
};

uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

// Keys and values are read in turn, a block at a time, which hardware prefetchers follow badly. So
// each line that is read asks for one of those that come next, and memory works during the sums.
METALQ_INLINE void fetch_ahead(uintptr_t next, int64_t offset) {
  constexpr int kCacheLine = 64, kSecondLevel = 2;
  if (offset % kCacheLine) return;
  __builtin_prefetch(reinterpret_cast<const void*>(next + offset), 0, kSecondLevel);
}

// Rows of the cache, for the products.
struct CacheRows {
  const float* data;
  int64_t size;
  uintptr_t next;  // may pass the end of the cache, which a prefetch tolerates

  METALQ_INLINE Floats at(int64_t row, int64_t first) const {
    fetch_ahead(next + row * size * sizeof(float), first * sizeof(float));
    return simd::load<Floats>(data + row * size + first);
  }
};

// A query or a key, normalised and rotated.
void embed(const FloatAttentionArgs& args,
           const StridedRows& rows,
           const Norm& norm,
           int64_t batch,
           int64_t head,
           int64_t token,
           float* out) {
  const FloatType type = args.type;
  const void* x = row_of(rows, type, batch, head, token);
  if (norm.weight) {
    normalize(x, type, norm, out, kFloat, args.key_size);
  } else {
    convert(x, type, out, kFloat, args.key_size);
  }
  const int64_t half = args.rotated / 2, angles = batch * args.angles_stride + token * args.rotated;
  for_each_vector(half, [&](int64_t low, int lanes) {
    const int64_t high = low + half;
    const auto at = [&](const void* table, int64_t i) {
      return load_floats(element(table, type, angles + i), type, lanes);
    };
    const Floats first = load_floats(out + low, kFloat, lanes);
    const Floats second = load_floats(out + high, kFloat, lanes);
    store_floats(out + low, kFloat, first * at(args.cos, low) - second * at(args.sin, low), lanes);
    store_floats(out + high, kFloat, second * at(args.cos, high) + first * at(args.sin, high),
                 lanes);
  });
}

void store_token(const FloatAttentionArgs& args, int64_t batch, int64_t head, int64_t token) {
  const FloatType type = args.type;
  const int64_t row =
      (batch * args.key_heads + head) * args.capacity + (args.length + token) % args.capacity;
  float key[kLargestFloatHead];
  embed(args, args.keys, args.key_norm, batch, head, token, key);
  convert(key, kFloat, element(args.key_cache, type, row * args.key_size), type, args.key_size);
  const void* value = row_of(args.values, type, batch, head, token);
  void* slot = element(args.value_cache, type, row * args.value_size);
  if (args.value_norm.weight) {
    normalize(value, type, args.value_norm, slot, type, args.value_size);
  } else {
    std::memcpy(slot, value, args.value_size * size_of(type));
  }
}

void multiply(float* values, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) {
    simd::store(values + i, simd::load<Floats>(values + i) * factor);
  }
}

// Some tokens' queries that share a head of the cache. Its rows go by token, and then by head.
struct QueryTile {
  int64_t head;  // counts through the whole batch
  int64_t first_token;
  int64_t tokens;
  int64_t group;

  int64_t rows() const { return tokens * group; }
  int64_t token(int64_t row) const { return first_token + row / group; }
};

int64_t oldest_seen(const FloatAttentionArgs& args, int64_t token) {
  return args.window ? std::max<int64_t>(0, args.length + token + 1 - args.window) : 0;
}

// A tile's queries, attending to some of the positions.
class SharedQueries {
 public:
  // The state goes to `softmaxes` and `sums`.
  SharedQueries(const FloatAttentionArgs& args, QueryTile tile, Softmax* softmaxes, float* sums)
      : args_(args),
        tile_(tile),
        rows_(tile.rows()),
        key_width_(padded(args.key_size)),
        value_width_(padded(args.value_size)),
        is_in_place_(args.type == kFloat && key_width_ == args.key_size &&
                     value_width_ == args.value_size),
        softmaxes_(softmaxes),
        sums_(sums),
        queries_(rows_ * key_width_),
        scores_(rows_ * kBlockPositions),
        transposed_(transposes() ? key_width_ * kBlockPositions : 0),
        staged_(is_in_place_ ? 0 : kBlockPositions * std::max(key_width_, value_width_) / kLanes) {
    std::fill_n(softmaxes_, rows_, Softmax{});
    std::fill_n(sums_, rows_ * value_width_, 0.0f);
    for (int row = 0; row < rows_; ++row) {
      float* query = queries_.data() + row * key_width_;
      embed(args, args.queries, args.query_norm, tile.head / args.key_heads,
            tile.head % args.key_heads * tile.group + row % tile.group, tile.token(row), query);
      std::fill(query + args.key_size, query + key_width_, 0.0f);
    }
  }

  // A block is adjacent positions without padding, so what padding holds is never read.
  void attend(int64_t position, int64_t end) {
    const bool* keep = args_.keep + tile_.head / args_.key_heads * args_.positions;
    while (position < end) {
      int64_t count = std::min(kBlockPositions, end - position);
      if (const void* padding = std::memchr(keep + position, 0, count)) {
        count = static_cast<const bool*>(padding) - (keep + position);
      }
      if (count) attend_to_block(position, count);
      position += count;
      while (position < end && !keep[position]) ++position;
    }
  }

 private:
  bool transposes() const { return tile_.tokens > 1 && rows_ >= kQueriesWorthTransposing; }

  // Rows of the cache as the products read them: in place, or else widened and padded.
  CacheRows floats_of(const void* rows, int64_t size, int64_t count, uintptr_t next) {
    if (is_in_place_) return {static_cast<const float*>(rows), size, next};
    const FloatType type = args_.type;
    const int64_t width = padded(size);
    float* staged = reinterpret_cast<float*>(staged_.data());
    if (width == size) {
      for (int64_t i = 0; i < count * size; i += kLanes) {
        fetch_ahead(next, i * size_of(type));
        simd::store(staged + i, load_floats(element(rows, type, i), type));
      }
    } else {
      std::fill_n(staged, count * width, 0.0f);
      for (int64_t row = 0; row < count; ++row) {
        convert(element(rows, type, row * size), type, staged + row * width, kFloat, size);
      }
    }
    return {staged, width, address_of(staged)};
  }

  // Puts up to kLanes keys in the columns from `column`. The last fills spare ones.
  void transpose(CacheRows keys, int count, int64_t column) {
    float* out = transposed_.data() + column;
    for (int64_t i = 0; i < key_width_; i += 4) {
      if (count == kLanes) {
        const auto* start = reinterpret_cast<const uint8_t*>(keys.data + i);
        const simd::Quad quad = simd::load_quad(start, key_width_ * sizeof(float));
        UNROLL for (int j = 0; j < 4; ++j)
          simd::store(out + (i + j) * kBlockPositions, quad[j]);
        continue;
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        const float* key = keys.data + std::min(lane, count - 1) * key_width_ + i;
        UNROLL for (int j = 0; j < 4; ++j)
          out[(i + j) * kBlockPositions + lane] = key[j];
      }
    }
  }

  void attend_to_block(int64_t position, int64_t count) {
    const FloatType type = args_.type;
    const int64_t key_size = args_.key_size, value_size = args_.value_size;
    const auto rows_of = [&](const void* cache, int64_t size) {
      return Unwrapped(cache, tile_.head, args_.capacity, size * size_of(type),
                       position % args_.capacity, count);
    };
    const Unwrapped key_rows = rows_of(args_.key_cache, key_size);
    const Unwrapped value_rows = rows_of(args_.value_cache, value_size);
    const void *keys = key_rows.data(), *values = value_rows.data();
    if (transposes() && count < kBlockPositions) {
      std::fill_n(transposed_.data(), key_width_ * kBlockPositions, 0.0f);
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      const int lanes = std::min<int64_t>(kLanes, count - i);
      const CacheRows rows = floats_of(element(keys, type, i * key_size), key_size, lanes,
                                       address_of(element(values, type, i * value_size)));
      if (transposes()) {
        transpose(rows, lanes, i);
      } else {
        dot_rows(queries_.data(), rows_, rows, lanes, key_width_, scores_.data() + i,
                 kBlockPositions);
      }
    }
    if (transposes()) {
      std::fill_n(scores_.data(), rows_ * kBlockPositions, 0.0f);
      mix_rows({queries_.data(), key_width_, key_width_}, rows_,
               FloatLevels{transposed_.data(), kBlockPositions}, kBlockPositions, scores_.data());
    }
    for (int64_t i = 0; i < tile_.tokens; ++i) {
      const int64_t token = tile_.first_token + i;
      const auto within = [&](int64_t p) { return std::clamp<int64_t>(p - position, 0, count); };
      const int32_t begin = within(oldest_seen(args_, token)),
                    end = within(args_.length + token + 1);
      for (int64_t row = i * tile_.group; row < (i + 1) * tile_.group; ++row) {
        weigh(row, count, begin, end);
      }
    }
    const uintptr_t next_keys = address_of(element(keys, type, count * key_size));
    const Weights weights{scores_.data(), kBlockPositions, count};
    const CacheRows rows = floats_of(values, value_size, count, next_keys);
    // Many queries would each ask for the same lines again.
    if (rows_ > kTaskQueries / 2) {
      mix_rows(weights, rows_, FloatLevels{rows.data, rows.size}, value_width_, sums_);
    } else {
      mix_rows(weights, rows_, rows, value_width_, sums_);
    }
  }

  // Turns a row's products into weights, which are zero outside of [begin, end), and fades what
  // came before to match.
  void weigh(int row, int64_t count, int32_t begin, int32_t end) {
    float* scores = scores_.data() + row * kBlockPositions;
    Softmax& softmax = softmaxes_[row];
    Floats largest_of_lanes = splat(softmax.largest);
    for (int32_t i = 0; i < count; i += kLanes) {
      Floats score = simd::load<Floats>(scores + i) * args_.scale;
      if (args_.softcap != 0) score = hyperbolic_tangent(score / args_.softcap) * args_.softcap;
      // Of a position before `begin`, the difference overflows.
      const Words place = Words(simd::lane_numbers() + (i - begin));
      score = place < static_cast<uint32_t>(end - begin) ? score : splat(kHidden);
      largest_of_lanes = larger(largest_of_lanes, score);
      simd::store(scores + i, score);
    }
    const float largest = largest_lane(largest_of_lanes);
    if (largest > softmax.largest) {
      const float fade = exponential(softmax.largest - largest);
      multiply(sums_ + row * value_width_, value_width_, fade);
      softmax = {largest, softmax.total * fade};
    }
    Floats totals = {};
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats weights = Exponential(simd::load<Floats>(scores + i) - largest).value();
      totals += weights;
      simd::store(scores + i, weights);
    }
    softmax.total += sum_of_lanes(totals);
  }

  const FloatAttentionArgs& args_;
  const QueryTile tile_;
  const int rows_;
  const int64_t key_width_, value_width_;
  const bool is_in_place_;
  Softmax* const softmaxes_;  // [rows]
  float* const sums_;         // [rows, value_width]
  FloatScratch queries_;      // [rows, key_width]
  FloatScratch scores_;       // [rows, kBlockPositions]
  FloatScratch transposed_;   // [key_width, kBlockPositions]
  Scratch<Floats, 32768> staged_;
};

// Joins the pieces of one query, which are `stride` rows apart, in order.
void write_result(const FloatAttentionArgs& args,
                  int64_t query,
                  const Softmax* softmaxes,
                  const float* sums,
                  int64_t pieces,
                  int64_t stride) {
  const FloatType type = args.type;
  float sink = kHidden;
  if (args.sinks) {
    sink = load_floats(element(args.sinks, type, query % args.queries.sizes[1]), type, 1)[0];
  }
  float largest = sink;
  for (int64_t i = 0; i < pieces; ++i) largest = std::max(largest, softmaxes[i * stride].largest);
  float total = exponential(sink - largest), fades[kEnoughTasks];
  for (int64_t i = 0; i < pieces; ++i) {
    fades[i] = exponential(softmaxes[i * stride].largest - largest);
    total += fades[i] * softmaxes[i * stride].total;
  }
  const float inverse = total == 0 ? 0 : 1 / total;
  for_each_vector(args.value_size, [&](int64_t first, int lanes) {
    Floats sum = {};
    for (int64_t i = 0; i < pieces; ++i) {
      const float* piece = sums + i * stride * padded(args.value_size);
      sum = multiply_add(simd::load<Floats>(piece + first), splat(fades[i]), sum);
    }
    store_floats(element(args.out, type, query * args.value_size + first), type, sum * inverse,
                 lanes);
  });
}

void write_results(const FloatAttentionArgs& args,
                   QueryTile tile,
                   const Softmax* softmaxes,
                   const float* sums,
                   int64_t pieces,
                   int64_t stride) {
  const int64_t first_token = tile.head / args.key_heads * args.queries.sizes[2];
  for (int64_t row = 0; row < tile.rows(); ++row) {
    const int64_t head = tile.head % args.key_heads * tile.group + row % tile.group;
    write_result(args, (first_token + tile.token(row)) * args.queries.sizes[1] + head,
                 softmaxes + row, sums + row * padded(args.value_size), pieces, stride);
  }
}

}  // namespace

void float_attention(const FloatAttentionArgs& args, ThreadPool pool) {
  const int64_t heads = args.queries.sizes[0] * args.key_heads, tokens = args.queries.sizes[2];
  const int64_t group = args.queries.sizes[1] / args.key_heads, width = padded(args.value_size);
  if (args.keys.data) {
    const ThreadPool storers = tokens > 1 ? pool : kThisThread;
    parallel_for(storers, heads * tokens, args.key_size, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        store_token(args, i / tokens / args.key_heads, i / tokens % args.key_heads, i % tokens);
      }
    });
  }

  const int64_t tile_tokens = std::clamp<int64_t>(kTaskQueries / group, 1, tokens);
  const int64_t head_tiles = divide_up(tokens, tile_tokens), tiles = heads * head_tiles;
  const int64_t rows = tile_tokens * group;
  const int64_t most_seen = args.length + tokens - oldest_seen(args, 0);
  // Each piece prepares its queries again, which several tokens must have more positions to repay.
  const int64_t shortest = tokens > 1 ? 4 * kBlockPositions : kShortestPiece;
  // A lone token's positions are split as if its sequence had neither padding nor neighbours, so
  // that a reply has the same bits in a batch. A shorter sequence's last pieces are then empty.
  const int64_t most_pieces = divide_up(kEnoughTasks, tokens > 1 ? tiles : args.key_heads);
  const auto pieces_for = [&](int64_t seen) {
    return std::clamp<int64_t>(seen / shortest, 1, most_pieces);
  };
  const int64_t pieces = pieces_for(most_seen);
  const int64_t saved_rows = pieces > 1 ? tiles * pieces * rows : 0;
  Scratch<Softmax, 2048> softmaxes(saved_rows);
  Scratch<Floats, 65536> vectors(saved_rows * width / kLanes);
  float* sums = reinterpret_cast<float*>(vectors.data());
  Scratch<std::atomic<int64_t>, 512> finished(pieces > 1 ? tiles : 0);
  for (int64_t i = 0; pieces > 1 && i < tiles; ++i) finished[i] = 0;

  const auto run = [&](int64_t task) {
    const int64_t index = task / pieces, piece = task % pieces;
    const int64_t first_token = index % head_tiles * tile_tokens;
    const QueryTile tile{index / head_tiles, first_token,
                         std::min(tile_tokens, tokens - first_token), group};
    const bool* keep = args.keep + tile.head / args.key_heads * args.positions;
    const int64_t end = args.length + first_token + tile.tokens;
    const int64_t oldest =
        std::find(keep + oldest_seen(args, first_token), keep + end, true) - keep;
    const int64_t seen = end - oldest, used = tokens > 1 ? pieces : pieces_for(seen);
    // Whole vectors of positions, but for the last piece.
    const auto start_of = [&](int64_t i) {
      return oldest + std::min(seen, padded(seen * i / used));
    };
    // Neighbouring tasks' softmaxes share a cache line, so this one's are written there once.
    Scratch<Softmax, 1024> own(rows);
    FloatScratch own_sums(pieces > 1 ? 0 : rows * width);
    SharedQueries(args, tile, own.data(), pieces > 1 ? sums + task * rows * width : own_sums.data())
        .attend(start_of(piece), start_of(piece + 1));
    if (pieces == 1) return write_results(args, tile, own.data(), own_sums.data(), 1, rows);
    std::copy_n(own.data(), tile.rows(), &softmaxes[task * rows]);
    // Whichever piece ends last joins them all.
    if (++finished[index] < pieces) return;
    const int64_t first = index * pieces * rows;
    write_results(args, tile, &softmaxes[first], sums + first * width, pieces, rows);
  };
  // Reading a vector of the cache from memory costs about as much as eight products with it.
  const int64_t cycles =
      most_seen / pieces * (args.key_size + args.value_size) * (rows + 8) / kLanes;
  balanced_for(pool, tiles * pieces, 1, cycles, [&](int64_t begin, int64_t last) {
    for (int64_t task = begin; task < last; ++task) run(task);
  });
}

}  // namespace metalq

#endif  // METALQ_FLOAT_ATTENTION_KERNELS

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"

namespace metalq {

inline bool is_float_cache(const at::Tensor& cache, const at::Tensor& queries) {
  return is_dense_cpu(cache) && cache.scalar_type() == queries.scalar_type() && cache.dim() == 4 &&
         cache.is_contiguous() && cache.size(0) == queries.size(0) && cache.size(1) > 0 &&
         cache.size(2) > 0 && cache.size(3) > 0 && cache.size(3) <= kLargestFloatHead &&
         cache.size(3) % kFloatHeadStep == 0;
}

// queries, key_cache, value_cache, length, keep, scale, window, softcap, sinks, keys, values, cos,
// sin, query_norm, key_norm, norm_eps, norm_one_plus, value_norm
inline at::Tensor float_attention_op(Arguments arguments) {
  const auto tensor = [&](int i) -> const at::Tensor& { return arguments[i].toTensor(); };
  const auto is_given = [&](int i) { return !arguments[i].isNone() && tensor(i).defined(); };
  const at::Tensor &queries = tensor(0), &key_cache = tensor(1), &value_cache = tensor(2);
  if (!is_float_rows(queries) || queries.dim() != 4 || queries.size(2) == 0) return {};
  if (!is_float_cache(key_cache, queries) || !is_float_cache(value_cache, queries)) return {};
  const int64_t batch = queries.size(0), heads = queries.size(1), key_size = queries.size(3);
  const int64_t key_heads = key_cache.size(1), capacity = key_cache.size(2);
  const int64_t tokens = queries.size(2), value_size = value_cache.size(3);
  if (key_cache.size(3) != key_size || heads == 0 || heads % key_heads != 0) return {};
  if (value_cache.size(1) != key_heads || value_cache.size(2) != capacity) return {};
  if (!is_array(tensor(3), at::kLong, {1}) || !is_dense_cpu(tensor(4))) return {};
  if (tensor(4).dim() != 2 || !is_array(tensor(4), at::kBool, {batch, tensor(4).size(1)}))
    return {};
  const int64_t window = arguments[6].toInt() > capacity ? 0 : arguments[6].toInt();
  const int64_t positions = tensor(4).size(1);
  const auto real = [&](int i) { return static_cast<float>(arguments[i].toDouble()); };
  if (positions == 0 || window < 0 || real(7) < 0) return {};

  if (is_given(9) != is_given(10) || is_given(11) != is_given(12)) return {};
  std::optional<FloatRows> keys, values;
  if (is_given(9)) {
    if (!goes_with(tensor(9), queries, {batch, key_heads, tokens, key_size})) return {};
    if (!goes_with(tensor(10), queries, {batch, key_heads, tokens, value_size})) return {};
    keys.emplace(tensor(9));
    values.emplace(tensor(10));
  }
  at::Tensor sinks, cos, sin, query_norm, key_norm, value_norm;
  int64_t rotated = 0, angle_rows = 1;
  if (is_given(11)) {
    if (!is_dense_cpu(tensor(11)) || tensor(11).dim() != 3) return {};
    rotated = tensor(11).size(2);
    if (tensor(11).size(0) != 1) angle_rows = batch;
    if (rotated == 0 || rotated % 2 != 0 || rotated > key_size) return {};
  }
  const bool fits = take_operand(arguments[8], queries, {heads}, sinks) &&
                    take_operand(arguments[11], queries, {angle_rows, tokens, rotated}, cos) &&
                    take_operand(arguments[12], queries, {angle_rows, tokens, rotated}, sin) &&
                    take_operand(arguments[13], queries, {key_size}, query_norm) &&
                    take_operand(arguments[14], queries, {key_size}, key_norm) &&
                    take_operand(arguments[17], queries, {value_size}, value_norm);
  if (!fits) return {};

  at::Tensor out = at::detail::empty_cpu({batch, tokens, heads, value_size}, queries.scalar_type());
  if (batch == 0) return out;
  const int64_t length = *static_cast<const int64_t*>(tensor(3).const_data_ptr());
  const bool may_wrap = window != 0 && window + tokens - 1 <= capacity;
  const int64_t room = may_wrap ? positions : std::min(positions, capacity);
  TORCH_CHECK_INDEX(length >= 0 && length <= room - tokens, "a step of ", tokens, " from position ",
                    length, " does not fit a cache of ", capacity, " slots with a window of ",
                    window, " and a mask of ", positions, " positions");
  const at::Tensor keep = tensor(4).contiguous();
  const FloatRows query_rows(queries);
  const auto norm = [&](const at::Tensor& weight) {
    return Norm{data_or_null(weight), real(15), arguments[16].toBool()};
  };
  float_attention({*float_type(queries.scalar_type()),
                   key_heads,
                   capacity,
                   key_size,
                   value_size,
                   query_rows.rows(),
                   key_cache.mutable_data_ptr(),
                   value_cache.mutable_data_ptr(),
                   length,
                   static_cast<const bool*>(keep.const_data_ptr()),
                   positions,
                   real(5),
                   window,
                   real(7),
                   data_or_null(sinks),
                   keys ? keys->rows() : StridedRows{},
                   values ? values->rows() : StridedRows{},
                   data_or_null(cos),
                   data_or_null(sin),
                   rotated,
                   angle_rows > 1 ? tokens * rotated : 0,
                   norm(query_norm),
                   norm(key_norm),
                   norm(value_norm),
                   out.mutable_data_ptr()},
                  torch_threads());
  return out;
}

const Operator<float_attention_op> kFloatAttention("_attention");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
