// The packed cache's kernels: how their work is shared out.
#include <atomic>
#include <optional>

#include "cache/encode.h"
#include "cache/query_block.h"
#include "kernels.h"
#include "parallel.h"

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
  const int64_t pieces =
      std::clamp<int64_t>(seen / kShortestPiece, 1, divide_up(kEnoughTasks, blocks));

  const NibbleDecoder nibbles(cache);
  const int64_t saved_rows = pieces == 1 ? 0 : blocks * pieces * block_rows;
  Scratch<Softmax, 1024> softmaxes(saved_rows);
  FloatScratch sums(saved_rows * size);
  std::atomic<int64_t> finished[kEnoughTasks] = {};

  const auto run = [&](int64_t task) {
    const int64_t block = task / pieces, head = block / head_blocks;
    const int64_t first = block % head_blocks * kBlockRows;
    const int count = std::min(block_rows, head_rows - first);
    QueryBlock queries(args, nibbles, {head / cache.heads, head % cache.heads, first, count});
    queries.attend(task % pieces, pieces);
    if (pieces > 1) {
      queries.save(&softmaxes[task * block_rows], sums.data() + task * block_rows * size);
      // Whichever piece ends last merges them all, always in the same order.
      if (++finished[block] < pieces) return;
      queries.forget();
      for (int64_t saved = block * pieces; saved < (block + 1) * pieces; ++saved) {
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
