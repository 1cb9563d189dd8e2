// Routed experts: each run of entries is gathered, and goes through `linear`. So a
// token's bits depend neither on the thread count nor on the other tokens.
#include <memory>

#include "float_io.h"
#include "kernels.h"
#include "routing.h"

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
    moe_entries(chunk, results.get(), pool);
    moe_combine({chunk.choices, results.get(), chunk.weights, hidden, args.type, chunk.out}, pool);
  }
}

}  // namespace metalq
