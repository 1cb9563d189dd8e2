// Rows of levels, as they are stored. `at(row, first)` gives a vector of a row's coordinates.
#pragma once

#include <optional>

#include "../scratch.h"
#include "lane_math.h"

namespace metalq::kv {

// Floats at the alignment of a vector. `count` is a multiple of kLanes.
class FloatScratch {
 public:
  explicit FloatScratch(int64_t count) : vectors_(count / kLanes) {}
  float* data() { return reinterpret_cast<float*>(vectors_.data()); }
  const float* data() const { return reinterpret_cast<const float*>(vectors_.data()); }

 private:
  Scratch<Floats, 4096> vectors_;
};

struct FloatLevels {
  const float* data;
  int64_t size;

  METALQ_INLINE Floats at(int64_t row, int64_t first) const {
    return simd::load<Floats>(data + row * size + first);
  }
};

struct ByteLevels {
  const uint8_t* codes;
  int64_t size;

  METALQ_INLINE Floats at(int64_t row, int64_t first) const {
    return simd::to_floats(simd::load_unsigned_bytes(codes + row * size + first) - 128);
  }
};

METALQ_OUTLINE inline void decode_bytes(const uint8_t* codes, int64_t count, float* out) {
  const ByteLevels levels{codes, count};
  for (int64_t first = 0; first < count; first += kHeadSizeStep) {
    UNROLL for (int i = 0; i < kHeadSizeStep; i += kLanes)
      simd::store(out + first + i, levels.at(0, first + i));
  }
}

// `out` has room for `count` rounded up to a multiple of 32.
METALQ_OUTLINE inline void decode_nibbles(const simd::NibbleTable& given,
                                          const uint8_t* codes,
                                          int64_t count,
                                          float* out) {
  const simd::NibbleTable table = given;  // which no store can change, so it stays in registers
  int64_t first = 0;
  for (; first + 32 <= count; first += 32)
    simd::decode_nibbles(table, codes + first / 2, out + first);
  if (first < count) {
    uint8_t padded[16] = {};
    std::memcpy(padded, codes + first / 2, kHeadSizeStep / 2);
    simd::decode_nibbles(table, padded, out + first);
  }
}

// A table for each coordinate. Rows are read side by side, one to a lane, so that a vector needs
// only one table and no gather.
class CoordinateTables {
 public:
  // `centroids` is [16, size].
  METALQ_OUTLINE CoordinateTables(const float* centroids, int64_t size)
      : size_(size), tables_(size * kCacheLevels) {
    for (int64_t i = 0; i < size; ++i) {
      for (int level = 0; level < kCacheLevels; ++level) {
        tables_.data()[i * kCacheLevels + level] = centroids[level * size + i];
      }
    }
  }

  // Calls use(coordinate, levels) for each coordinate of up to kLanes rows.
  template <class Use>
  METALQ_INLINE void for_each_coordinate(const uint8_t* codes, int rows, Use use) const {
    const int64_t size = size_, row_bytes = size / 2;
    const float* tables = tables_.data();
    // A quad reads half its length beyond a row whose size is an odd multiple of 16.
    uint8_t padded[kLanes * kLargestHeadSize / 2 + 8];
    if (rows < kLanes || size % 32 != 0) {
      std::memcpy(padded, codes, rows * row_bytes);
      std::memset(padded + rows * row_bytes, 0, (kLanes - rows) * row_bytes + 8);
      codes = padded;
    }
    for (int64_t first = 0; first < size; first += 32) {
      const simd::Quad quad = simd::load_quad(codes + first / 2, row_bytes);
      const int words = size - first < 32 ? 2 : 4;
      NO_UNROLL for (int word = 0; word < words; ++word) {
        UNROLL for (int nibble = 0; nibble < 8; ++nibble) {
          const int64_t i = first + 8 * word + nibble;
          const auto& table = *reinterpret_cast<const simd::FloatTable*>(tables + i * kCacheLevels);
          use(i, simd::look_up_floats(table, quad[word] >> 4 * nibble));
        }
      }
    }
  }

  // `out` has room for `rows` rounded up to a multiple of kLanes.
  METALQ_OUTLINE void decode(const uint8_t* codes, int rows, float* out) const {
    const int64_t size = size_;
    Floats columns[kLargestHeadSize];
    for (int row = 0; row < rows; row += kLanes) {
      for_each_coordinate(codes + row * size / 2, std::min(kLanes, rows - row),
                          [&](int64_t i, Floats levels) { columns[i] = levels; });
      for (int64_t first = 0; first < size; first += kLanes) {
        UNROLL for (int lane = 0; lane < kLanes; lane += 4) {
          const simd::Quad quad = simd::load_quad(
              reinterpret_cast<const uint8_t*>(columns + first) + 4 * lane, sizeof(Floats));
          UNROLL for (int i = 0; i < 4; ++i)
            simd::store(out + (row + lane + i) * size + first, quad[i]);
        }
      }
    }
  }

 private:
  int64_t size_;
  FloatScratch tables_;  // [size, 16]
};

// Whichever table a cache has.
class NibbleDecoder {
 public:
  explicit NibbleDecoder(const PackedCache& cache) : size_(cache.size), shared_(cache.centroids) {
    if (cache.per_coordinate) own_.emplace(cache.centroids, size_);
  }

  // `out` has room for `rows` rounded up to a multiple of kLanes.
  void decode(const uint8_t* codes, int rows, float* out) const {
    if (own_) return own_->decode(codes, rows, out);
    decode_nibbles(shared_, codes, rows * size_, out);
  }

 private:
  int64_t size_;
  simd::NibbleTable shared_;
  std::optional<CoordinateTables> own_;
};

METALQ_INLINE void prefetch(const void* first, int64_t offset, int64_t bytes) {
  // The address may be beyond the array, which a prefetch allows but a pointer does not.
  const uintptr_t start = reinterpret_cast<uintptr_t>(first) + offset;
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(reinterpret_cast<void*>(start + i));
}

}  // namespace metalq::kv
