// The CPU kernels as their callers see them. Nothing below this interface includes torch, so the
// kernels can be cross-compiled and tested alone. Arguments are trusted.
#pragma once

#include <cstddef>
#include <cstdint>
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
};

// Ignores case. Null for an unknown name.
const FormatKernels* find_format(std::string_view name);

}  // namespace metalq
