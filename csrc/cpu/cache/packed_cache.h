// The cache, and a query of it, as the kernels see them.
#pragma once

#include "../kernels.h"

namespace metalq {

// These repeat _formats/kv_tables.py.
constexpr int kCacheLevels = 16;
constexpr int kHeadSizeStep = 16;
constexpr int kLargestHeadSize = 512;

struct CacheCodes {
  uint8_t* data;      // [batch, heads, capacity, row_bytes]
  int64_t row_bytes;  // the head size, or half of it
};

// Python's `PackedCache` gives the meaning of each.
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

}  // namespace metalq
