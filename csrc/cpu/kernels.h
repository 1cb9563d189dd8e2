// What the CPU kernels and their callers share. Each file in ops/ holds a family of operators, in
// three parts:
//
//   its interface                  the kernels' arguments, which are trusted, and declarations
//   #ifdef METALQ_<FILE>_KERNELS   the kernels, which the build compiles as a unit of their own
//   #ifdef METALQ_WITH_TORCH       the checks of torch's arguments, and the registration
//
// Torch's headers are slow to compile, so ops.cpp alone reads them, with every file's last part.
// The rest can be cross-compiled and tested without torch.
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
  int64_t tail_bytes;  // after a row's blocks
  const Product* product;
  void (*dequantize)(const DequantizeArgs&, ThreadPool);
  // Null unless the format has a codebook of its own. False if the values do not fit it.
  bool (*set_codebook)(const int8_t* values, int64_t count) = nullptr;

  int64_t row_bytes(int64_t width) const { return width / block_values * block_bytes + tail_bytes; }
};

// Ignores case. Null for an unknown name.
const FormatKernels* find_format(std::string_view name);

// The table that a format's codes index. _formats/native.py repeats this layout.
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

}  // namespace metalq
