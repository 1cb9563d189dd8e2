// The CPU kernels as their callers see them. Nothing below this interface includes torch, so the
// kernels can be cross-compiled and tested alone. Arguments are trusted.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace metalq {

enum class FloatType { kFloat32, kFloat16, kBFloat16 };

constexpr int64_t size_of(FloatType type) {
  return type == FloatType::kFloat32 ? 4 : 2;
}

using RangeBody = void (*)(int64_t begin, int64_t end, void* context);

struct ThreadPool {
  // Calls `body` on ranges that cover [0, count) once, on several threads if count exceeds `grain`.
  void (*run)(int64_t count, int64_t grain, RangeBody body, void* context);
  int threads;
};

struct PackedMatrix {
  const uint8_t* data;  // any alignment
  int64_t rows;
  int64_t row_stride;  // in bytes
  int64_t width;       // values in a row: a positive multiple of the format's block
};

struct DequantizeArgs {
  PackedMatrix weight;
  const int64_t* row_ids;  // [count], or null for rows 0 to count - 1
  int64_t count;
  FloatType type;
  void* out;  // [count, width]
};

struct Product;  // tile.h

struct FormatKernels {
  std::string_view name;
  int64_t block_values;
  int64_t block_bytes;
  const Product* product;
  void (*dequantize)(const DequantizeArgs&, ThreadPool);
  // Null unless the format has a codebook of its own. False if the values do not fit it.
  bool (*set_codebook)(const int8_t* values, int64_t count) = nullptr;
};

// The table that a format's codes index. _native/cpu.py repeats this layout.
struct Codebook {
  const char* format;
  const int8_t* values;
  int64_t count;
};

// Copies the tables, which must happen before any kernel runs. Returns null, or a format whose
// table is missing or does not fit it.
const FormatKernels* set_codebooks(const Codebook* codebooks, int64_t count);

enum class Activation { kSilu, kGelu, kGeluTanh };

inline std::optional<Activation> activation_named(std::string_view name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  return std::nullopt;
}

// x * rsqrt(mean(x^2) + eps) * weight, or times 1 + weight.
struct Norm {
  const void* weight = nullptr;  // [width]
  float eps = 0;
  bool one_plus = false;
};

struct Projection {
  const FormatKernels* format = nullptr;
  PackedMatrix weight = {};
  const void* bias = nullptr;  // [rows], or null
};

constexpr int kMostProjections = 3;

// Products of x with matrices of one width, side by side. Unused projections have no rows.
struct LinearArgs {
  std::array<Projection, kMostProjections> projections;
  int64_t tokens;
  FloatType type;  // of everything but the matrices
  const void* x;   // [tokens, width]
  void* out;       // [tokens, outputs()]
  Norm norm = {};  // applied to x, if it has a weight
  // Makes the result gate(first product) * second product.
  std::optional<Activation> gate = std::nullopt;
  // Makes the result residual + scale * result.
  const void* residual = nullptr;  // like out
  float scale = 1;

  int64_t width() const { return projections[0].weight.width; }
  int64_t outputs() const {
    int64_t rows = 0;
    for (const Projection& projection : projections) rows += projection.weight.rows;
    return gate ? rows / 2 : rows;
  }
};

void linear(const LinearArgs& args, ThreadPool pool);

// Rows of adjacent values, at any strides in the dimensions before them.
struct StridedRows {
  const void* data;
  const int64_t* sizes;    // [dims]
  const int64_t* strides;  // [dims], in values
  int64_t dims;

  int64_t count() const {
    int64_t rows = 1;
    for (int64_t dim = 0; dim < dims; ++dim) rows *= sizes[dim];
    return rows;
  }
  int64_t offset(int64_t row) const {
    int64_t offset = 0;
    for (int64_t dim = dims - 1; row > 0; row /= sizes[dim--]) {
      offset += row % sizes[dim] * strides[dim];
    }
    return offset;
  }
};

struct RmsNormArgs {
  StridedRows x;
  int64_t width;
  Norm norm;
  FloatType type;
  void* out;  // [x.count(), width]
};

void rms_norm(const RmsNormArgs& args, ThreadPool pool);

struct RotaryArgs {
  StridedRows x;    // [batch, heads, tokens] rows of `width`
  StridedRows cos;  // [batch or 1, tokens] rows of `rotated`
  StridedRows sin;  // alike
  int64_t width;
  int64_t rotated;  // positive, even, and at most `width`
  FloatType type;
  void* out;  // [x.count(), width]
};

void rotary(const RotaryArgs& args, ThreadPool pool);

// An entry is one of a token's `top_k` choices of expert. An id that names none drops its entry.
struct Choices {
  const int64_t* ids;  // [tokens, top_k]
  int64_t tokens;
  int64_t top_k;
  int64_t experts;
  // For a wave, [experts]: where each one's matrices are, or -1 to leave its entries alone.
  const int32_t* slots = nullptr;
};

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

struct MoeArgs {
  Choices choices;
  ExpertMatrices gate_up;
  ExpertMatrices down;
  Activation activation;
  FloatType type;        // of x and out
  const void* x;         // [tokens, hidden]
  const float* weights;  // [tokens, top_k]
  void* out;             // [tokens, hidden]
};

struct CombineArgs {
  Choices choices;
  const float* results;  // [tokens, top_k, hidden]
  const float* weights;  // [tokens, top_k]
  int64_t hidden;
  FloatType type;
  void* out;  // [tokens, hidden]
};

// A wave leaves the rows of dropped entries alone too; otherwise they become zeros.
void grouped_linear(const GroupedArgs& args, ThreadPool pool);
void moe(const MoeArgs& args, ThreadPool pool);
// The two halves of `moe`. The first uses neither `weights` nor `out`.
void moe_entries(const MoeArgs& args, float* results, ThreadPool pool);
void moe_combine(const CombineArgs& args, ThreadPool pool);

// These repeat _formats/kv_tables.py and _plan/cache.py.
constexpr int kCacheLevels = 16;
constexpr int kHeadSizeStep = 16;
constexpr int kLargestHeadSize = 256;
constexpr int64_t kReadBlock = 2048;

struct CacheCodes {
  uint8_t* data;      // [batch, heads, capacity, row_bytes]
  int64_t row_bytes;  // the head size, or half of it
};

// `PackedCache` in _backends/interface.py gives the meaning of each.
struct PackedCache {
  int64_t batch;
  int64_t heads;
  int64_t capacity;
  int64_t size;
  CacheCodes keys;
  CacheCodes values;
  float* scales;  // [batch, heads, capacity, 2]
  int64_t length;
  const float* rotation;   // [2, size, size]
  const float* centroids;  // [16], or [16, size]
  bool per_coordinate;
  const float* key_mean;  // [batch, heads, size]
  const float* key_gain;  // alike
};

struct AppendArgs {
  PackedCache cache;
  FloatType type;
  StridedRows keys;    // [batch, heads, tokens] rows; the tokens do not exceed the capacity
  StridedRows values;  // alike
  const bool* keep;    // [batch, tokens], or null
};

// The cache holds every position that a query sees.
struct AttentionArgs {
  PackedCache cache;
  FloatType type;       // of queries, sinks and out
  StridedRows queries;  // [batch, query heads, tokens] rows, and at least one
  const void* sinks;    // [query heads], or null
  float scale;
  int64_t window;  // 0 for none
  float softcap;   // 0 for none
  void* out;       // [batch, tokens, query heads, size]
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

// Ignores case. Null for an unknown name.
const FormatKernels* find_format(std::string_view name);

}  // namespace metalq
