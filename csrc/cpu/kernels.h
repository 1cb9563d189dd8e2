// The CPU kernels as their callers see them. Nothing below this interface includes torch, so the
// kernels can be cross-compiled and tested alone. Arguments are trusted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace metalq {

enum class FloatType { kFloat32, kFloat16, kBFloat16 };

constexpr int64_t size_of(FloatType type) {
  return type == FloatType::kFloat32 ? 4 : 2;
}

// Calls `body` on ranges that cover [0, count) once, on several threads if count exceeds `grain`.
using RangeBody = void (*)(int64_t begin, int64_t end, void* context);
using ThreadPool = void (*)(int64_t count, int64_t grain, RangeBody body, void* context);

struct PackedMatrix {
  const uint8_t* data;  // any alignment
  int64_t rows;
  int64_t row_stride;  // in bytes
  int64_t width;       // values in a row: a positive multiple of the format's block
};

struct LinearArgs {
  PackedMatrix weight;
  int64_t tokens;
  FloatType type;    // of x, bias and out
  const void* x;     // [tokens, width]
  const void* bias;  // [rows], or null
  void* out;         // [tokens, rows]
};

struct DequantizeArgs {
  PackedMatrix weight;
  const int64_t* row_ids;  // [count], or null for rows 0 to count - 1
  int64_t count;
  FloatType type;
  void* out;  // [count, width]
};

struct FormatKernels {
  std::string_view name;
  int64_t block_values;
  int64_t block_bytes;
  void (*linear)(const LinearArgs&, ThreadPool);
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

// An entry is one of a token's `top_k` choices of expert. An id that names none drops its entry.
struct Choices {
  const int64_t* ids;  // [tokens, top_k]
  int64_t tokens;
  int64_t top_k;
  int64_t experts;
};

struct ExpertMatrices {
  const FormatKernels* format;
  PackedMatrix first;
  int64_t stride;  // from one expert to the next, in bytes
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

enum class Activation { kSilu, kGelu, kGeluTanh };

inline std::optional<Activation> activation_named(std::string_view name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  return std::nullopt;
}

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

// `threads` is the size of the pool.
void grouped_linear(const GroupedArgs& args, ThreadPool pool, int threads);
void moe(const MoeArgs& args, ThreadPool pool, int threads);

// Ignores case. Null for an unknown name.
const FormatKernels* find_format(std::string_view name);

}  // namespace metalq
