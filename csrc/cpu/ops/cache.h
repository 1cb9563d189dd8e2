// The quantized key-value cache: appending, attending, and a plain read to measure them against.
// This file shares their work out, and cache/ has the arithmetic.
#pragma once

#include "../cache/packed_cache.h"

namespace metalq {

// This repeats the planner's READ_BLOCK.
constexpr int64_t kReadBlock = 2048;

struct AppendArgs {
  PackedCache cache;
  FloatType type;
  StridedRows keys;    // [batch, heads, tokens] rows; the tokens do not exceed the capacity
  StridedRows values;  // alike
  const bool* keep;    // [batch, tokens], or null
};

struct ReadArgs {
  const uint8_t* rows;     // float16, or nibbles if there are centroids
  const float* centroids;  // [16, size], or null
  int64_t count;
  int64_t size;
  float* out;  // [count / kReadBlock rounded up, size]
};

void kv_append(const AppendArgs& args, ThreadPool pool);
void kv_attention(const AttentionArgs& args, ThreadPool pool);
void kv_read(const ReadArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_CACHE_KERNELS

#include <atomic>
#include <optional>

#include "../cache/encode.h"
#include "../cache/query_block.h"
#include "../parallel.h"

namespace metalq {
namespace {

using namespace kv;

// A sequence is split until there are this many tasks, whatever the number of threads.
constexpr int64_t kEnoughTasks = 64;
// Each piece rotates its queries again, which costs as much as size / 2 positions.
constexpr int64_t kShortestPiece = 1024;
// Tokens that one task encodes.
constexpr int kAppendRows = 16;

int64_t cycles_of(int64_t multiplications) {
  return multiplications / kLanes;
}

void append_rows(const AppendArgs& args, int64_t head, int64_t first, int rows) {
  const PackedCache& cache = args.cache;
  const int64_t size = cache.size, batch = head / cache.heads, tokens = args.keys.sizes[2];
  FloatScratch given(2 * rows * size), rotated(2 * rows * size);
  for (int row = 0; row < rows; ++row) {
    float *key = given.data() + 2 * row * size, *value = key + size;
    const auto load = [&](const StridedRows& vectors, float* target) {
      convert(row_of(vectors, args.type, batch, head % cache.heads, first + row), args.type, target,
              FloatType::kFloat32, size);
    };
    load(args.keys, key);
    load(args.values, value);
    const float *mean = cache.key_mean + head * size, *gain = cache.key_gain + head * size;
    for (int64_t i = 0; i < size; i += kLanes) {
      const auto at = [&](const float* vector) { return simd::load<Floats>(vector + i); };
      simd::store(key + i, (at(key) - at(mean)) * at(gain));
    }
  }
  rotate(given.data(), 2 * rows, cache.rotation, size, rotated.data());

  // Not negative, even if the length is.
  const int64_t start = cache.length % cache.capacity + cache.capacity;
  for (int row = 0; row < rows; ++row) {
    const int64_t slot = head * cache.capacity + (start + first + row) % cache.capacity;
    const bool kept = !args.keep || args.keep[batch * tokens + first + row];
    for (const int side : {0, 1}) {
      const CacheCodes codes = side ? cache.values : cache.keys;
      const float scale = encode(cache, rotated.data() + (2 * row + side) * size, codes.row_bytes,
                                 codes.data + slot * codes.row_bytes);
      cache.scales[2 * slot + side] = kept ? scale : side ? 0 : -1;
    }
  }
}

// Far enough ahead to hide the latency of memory.
constexpr int64_t kReadAhead = 4096;

METALQ_OUTLINE void add_halves(const uint8_t* rows, int64_t count, int64_t size, float* sums) {
  const auto at = [&](int64_t row, int64_t first) {
    return simd::from_float16(simd::load<Halves>(rows + 2 * (row * size + first)));
  };
  const auto add = [&](int64_t first, Floats values) {
    simd::store(sums + first, simd::load<Floats>(sums + first) + values);
  };
  std::fill_n(sums, size, 0.0f);
  int64_t row = 0;
  for (; row + 4 <= count; row += 4) {
    prefetch(rows, 2 * row * size + kReadAhead, 8 * size);
    for (int64_t i = 0; i < size; i += kLanes) {
      add(i, (at(row, i) + at(row + 1, i)) + (at(row + 2, i) + at(row + 3, i)));
    }
  }
  for (; row < count; ++row) {
    for (int64_t i = 0; i < size; i += kLanes) add(i, at(row, i));
  }
}

METALQ_OUTLINE void add_nibbles(
    const uint8_t* rows, int64_t count, int64_t size, const CoordinateTables& tables, float* sums) {
  Floats columns[kLargestHeadSize];
  std::fill_n(columns, size, Floats{});
  int64_t row = 0;
  for (; row + kLanes <= count; row += kLanes) {
    prefetch(rows, row * size / 2 + kReadAhead, kLanes * size / 2);
    tables.for_each_coordinate(rows + row * size / 2, kLanes,
                               [&](int64_t i, Floats levels) { columns[i] += levels; });
  }
  if (const int rest = count - row) {
    const Ints is_row = simd::lane_numbers() < rest;
    tables.for_each_coordinate(rows + row * size / 2, rest, [&](int64_t i, Floats levels) {
      columns[i] += choose(is_row, levels, Floats{});
    });
  }
  for (int64_t i = 0; i < size; i += kLanes) simd::store(sums + i, sum_of_each(columns + i));
}

}  // namespace

void kv_append(const AppendArgs& args, ThreadPool pool) {
  const PackedCache& cache = args.cache;
  const int64_t tokens = args.keys.sizes[2], blocks = divide_up(tokens, kAppendRows);
  const int64_t cycles =
      cycles_of(2 * std::min<int64_t>(tokens, kAppendRows) * cache.size * cache.size);
  parallel_for(pool, cache.batch * cache.heads * blocks, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % blocks * kAppendRows;
      append_rows(args, task / blocks, first, std::min<int64_t>(kAppendRows, tokens - first));
    }
  });
}

void kv_attention(const AttentionArgs& args, ThreadPool pool) {
  const PackedCache& cache = args.cache;
  const int64_t size = cache.size;
  const int64_t head_rows = args.queries.sizes[1] / cache.heads * args.queries.sizes[2];
  const int64_t block_rows = std::min<int64_t>(head_rows, kBlockRows);
  const int64_t head_blocks = divide_up(head_rows, kBlockRows);
  const int64_t blocks = cache.batch * cache.heads * head_blocks;
  const int64_t seen = args.window ? std::min(args.window, cache.length) : cache.length;
  // As over a float cache, a lone token is split as if it had neither padding nor neighbours.
  const bool is_lone = args.queries.sizes[2] == 1;
  const int64_t most_pieces = divide_up(kEnoughTasks, is_lone ? blocks / cache.batch : blocks);
  const auto pieces_for = [&](int64_t positions) {
    return std::clamp<int64_t>(positions / kShortestPiece, 1, most_pieces);
  };
  const int64_t pieces = pieces_for(seen);
  Scratch<int64_t, 512> oldests(cache.batch);
  for (int64_t row = 0; row < cache.batch; ++row) {
    const float* scales = cache.scales + 2 * row * cache.heads * cache.capacity;
    int64_t oldest = is_lone ? cache.length - seen : 0;
    while (is_lone && oldest < cache.length && scales[2 * (oldest % cache.capacity)] < 0) ++oldest;
    oldests[row] = oldest;
  }

  const NibbleDecoder nibbles(cache);
  const int64_t saved_rows = pieces == 1 ? 0 : blocks * pieces * block_rows;
  Scratch<Softmax, 1024> softmaxes(saved_rows);
  FloatScratch sums(saved_rows * size);
  Scratch<std::atomic<int64_t>, 512> finished(blocks);
  for (int64_t block = 0; block < blocks; ++block) finished[block] = 0;

  const auto run = [&](int64_t task) {
    const int64_t block = task / pieces, head = block / head_blocks;
    const int64_t first = block % head_blocks * kBlockRows;
    const int count = std::min(block_rows, head_rows - first);
    const int64_t oldest = oldests[head / cache.heads];
    const int64_t used = is_lone ? pieces_for(cache.length - oldest) : pieces;
    if (task % pieces >= used) return;
    QueryBlock queries(args, nibbles, {head / cache.heads, head % cache.heads, first, count});
    queries.attend(task % pieces, used, oldest);
    if (used > 1) {
      queries.save(&softmaxes[task * block_rows], sums.data() + task * block_rows * size);
      // Whichever piece ends last merges them all, always in the same order.
      if (++finished[block] < used) return;
      queries.forget();
      for (int64_t saved = block * pieces; saved < block * pieces + used; ++saved) {
        queries.merge(&softmaxes[saved * block_rows], sums.data() + saved * block_rows * size);
      }
    }
    queries.write_result();
  };
  const int64_t cycles = cycles_of(block_rows * size * (seen / pieces + size));
  balanced_for(pool, blocks * pieces, 1, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) run(task);
  });
}

void kv_read(const ReadArgs& args, ThreadPool pool) {
  const int64_t size = args.size;
  std::optional<CoordinateTables> tables;
  if (args.centroids) tables.emplace(args.centroids, size);
  const auto add_blocks = [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t first = block * kReadBlock, count = std::min(kReadBlock, args.count - first);
      float* sums = args.out + block * size;
      if (tables) {
        add_nibbles(args.rows + first * size / 2, count, size, *tables, sums);
      } else {
        add_halves(args.rows + first * size * 2, count, size, sums);
      }
    }
  };
  balanced_for(pool, divide_up(args.count, kReadBlock), 1, cycles_of(kReadBlock * size),
               add_blocks);
}

}  // namespace metalq

#endif  // METALQ_CACHE_KERNELS

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"

namespace metalq {

constexpr size_t kCacheFields = 8;

inline bool is_head_size(int64_t size) {
  return size == kLargestHeadSize ||
         (size > 0 && size <= kLargestHeadSize / 2 && size % kHeadSizeStep == 0);
}

// The first arguments, if they are a cache for `vectors`.
inline std::optional<PackedCache> cache_of(Arguments arguments, const at::Tensor& vectors) {
  const at::Tensor& scales = arguments[2].toTensor();
  if (!is_float_rows(vectors) || vectors.dim() != 4) return {};
  if (!is_dense_cpu(scales) || scales.dim() != 4) return {};
  const int64_t batch = scales.size(0), heads = scales.size(1), capacity = scales.size(2);
  const int64_t size = vectors.size(3);
  if (heads == 0 || capacity == 0 || !is_head_size(size) || vectors.size(0) != batch) return {};

  const auto field = [&](int i) -> const at::Tensor& { return arguments[i].toTensor(); };
  const auto is = [&](int i, at::ScalarType dtype, at::IntArrayRef shape) {
    return is_array(field(i), dtype, shape) && field(i).is_contiguous();
  };
  const auto are_codes = [&](int i) {
    return is(i, at::kByte, {batch, heads, capacity, size}) ||
           is(i, at::kByte, {batch, heads, capacity, size / 2});
  };
  const bool per_coordinate = is(5, at::kFloat, {kCacheLevels, size});
  const bool fits =
      are_codes(0) && are_codes(1) && is(2, at::kFloat, {batch, heads, capacity, 2}) &&
      is(3, at::kLong, {1}) && is(4, at::kFloat, {2, size, size}) &&
      (per_coordinate || is(5, at::kFloat, {kCacheLevels})) &&
      is(6, at::kFloat, {batch, heads, size}) && is(7, at::kFloat, {batch, heads, size});
  if (!fits) return {};

  const auto codes = [&](int i) {
    return CacheCodes{static_cast<uint8_t*>(field(i).mutable_data_ptr()), field(i).size(3)};
  };
  const auto floats = [&](int i) { return static_cast<const float*>(field(i).const_data_ptr()); };
  return PackedCache{batch,
                     heads,
                     capacity,
                     size,
                     codes(0),
                     codes(1),
                     static_cast<float*>(scales.mutable_data_ptr()),
                     *static_cast<const int64_t*>(field(3).const_data_ptr()),
                     floats(4),
                     floats(5),
                     per_coordinate,
                     floats(6),
                     floats(7)};
}

// the cache, keys, values, keep
inline at::Tensor kv_append_op(Arguments arguments) {
  const at::Tensor& keys = arguments[kCacheFields].toTensor();
  const at::Tensor& values = arguments[kCacheFields + 1].toTensor();
  const auto cache = cache_of(arguments, keys);
  if (!cache || keys.size(1) != cache->heads || !goes_with(values, keys, keys.sizes())) return {};
  const int64_t tokens = keys.size(2);
  if (tokens > cache->capacity) return {};
  at::Tensor keep = arguments[kCacheFields + 2].toOptional<at::Tensor>().value_or(at::Tensor());
  if (keep.defined()) {
    if (!is_array(keep, at::kBool, {cache->batch, tokens})) return {};
    keep = keep.contiguous();
  }

  const FloatRows key_rows(keys), value_rows(values);
  kv_append({*cache, *float_type(keys.scalar_type()), key_rows.rows(), value_rows.rows(),
             static_cast<const bool*>(data_or_null(keep))},
            torch_threads());
  at::Tensor length = at::detail::empty_cpu({1}, at::kLong);
  *static_cast<uint64_t*>(length.mutable_data_ptr()) = uint64_t(cache->length) + tokens;
  return length;
}

inline bool holds_all_seen(const PackedCache& cache, int64_t tokens, int64_t window) {
  if (cache.length < tokens) return false;
  const int64_t oldest = window ? std::max<int64_t>(0, cache.length - tokens + 1 - window) : 0;
  return cache.length - oldest <= cache.capacity;
}

// the cache, queries, sinks, scale, window, softcap
inline at::Tensor kv_attention_op(Arguments arguments) {
  const Arguments own = arguments.slice(kCacheFields);
  const at::Tensor& queries = own[0].toTensor();
  const auto cache = cache_of(arguments, queries);
  const int64_t window = own[3].toInt();
  const double scale = own[2].toDouble(), softcap = own[4].toDouble();
  if (!cache || queries.size(1) % cache->heads != 0 || window < 0 || softcap < 0) return {};
  const int64_t heads = queries.size(1), tokens = queries.size(2);
  at::Tensor sinks;
  if (!take_operand(own[1], queries, {heads}, sinks)) return {};

  at::Tensor out = empty_rows({cache->batch, tokens, heads}, cache->size, queries.scalar_type());
  if (out.numel() == 0) return out;
  if (cache->length == 0) return out.zero_();
  TORCH_CHECK_INDEX(holds_all_seen(*cache, tokens, window), "a cache of ", cache->capacity,
                    " slots, with ", cache->length, " tokens appended, does not hold all that ",
                    tokens, " queries attend to");
  const FloatRows rows(queries);
  kv_attention(
      {*cache, *float_type(queries.scalar_type()), rows.rows(), data_or_null(sinks),
       static_cast<float>(scale), window, static_cast<float>(softcap), out.mutable_data_ptr()},
      torch_threads());
  return out;
}

// rows, centroids
inline at::Tensor kv_read_op(Arguments arguments) {
  const at::Tensor& given = arguments[0].toTensor();
  at::Tensor centroids = arguments[1].toOptional<at::Tensor>().value_or(at::Tensor());
  if (!is_dense_cpu(given) || given.dim() != 2) return {};
  const bool packed = centroids.defined();
  const int64_t count = given.size(0), size = given.size(1) * (packed ? 2 : 1);
  if (!is_head_size(size) || given.scalar_type() != (packed ? at::kByte : at::kHalf)) return {};
  if (packed) {
    if (!is_array(centroids, at::kFloat, {kCacheLevels, size})) return {};
    centroids = centroids.contiguous();
  }

  const at::Tensor rows = given.contiguous();
  at::Tensor out = empty_rows({(count + kReadBlock - 1) / kReadBlock}, size, at::kFloat);
  kv_read({static_cast<const uint8_t*>(rows.const_data_ptr()),
           static_cast<const float*>(data_or_null(centroids)), count, size,
           static_cast<float*>(out.mutable_data_ptr())},
          torch_threads());
  return out;
}

const Operator<kv_append_op> kKvAppend("_kv_append");
const Operator<kv_attention_op> kKvAttention("_kv_attention");
const Operator<kv_read_op> kKvRead("_kv_read");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
