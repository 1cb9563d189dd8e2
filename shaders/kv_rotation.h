// The cache's rotation, for vectors that each lie in the registers of one simdgroup. Its matrix is
// Hadamard's with a factor, whose sign is random, for each row.
#include "common.h"

// A lane holds pairs of coordinates, which may share a byte of codes.
template <uint SIZE>
struct Pairs {
  enum : uint { COUNT = (SIZE / 2 + LANES - 1) / LANES * 2 };

  INLINE static uint coordinate(uint i, uint lane) { return 2 * (lane + i / 2 * LANES) + i % 2; }
  INLINE static bool has(uint i, uint lane) {
    return (i / 2 + 1) * 2 * LANES <= SIZE || coordinate(i, lane) < SIZE;
  }
  INLINE static uint clamped(uint i, uint lane) { return has(i, lane) ? coordinate(i, lane) : 0; }
};

// To rotate, multiply by `factor` and `mix`. To rotate back, `mix` by the second matrix and then
// multiply. The first VECTORS simdgroups have a vector each, and all must call `mix`.
template <uint SIZE, uint VECTORS, uint SIMDGROUPS>
struct Rotation {
  using Own = Pairs<SIZE>;
  enum : uint {
    // Sylvester's matrices need no reading, and a step for each bit of SIZE.
    IS_SYLVESTER = (SIZE & (SIZE - 1)) == 0,
    ROOM_FLOATS = IS_SYLVESTER ? 1 : 2 * VECTORS * SIZE,
    // The rows of any other matrix that are loaded at once.
    BATCH = SIZE <= 96 ? SIZE / 2
    : SIZE <= 192      ? SIZE / 4
                       : SIZE / 8,
  };
  static_assert(VECTORS <= SIMDGROUPS, "a vector has a simdgroup");

  // The first column of Sylvester's matrix is all ones, so there the factors stand alone.
  INLINE static float factor(const device float* rotation, uint coordinate) {
    return IS_SYLVESTER ? rotation[SIZE * SIZE + coordinate] : 1.0f;
  }

  INLINE static void butterflies(thread float* own, uint lane) {
    UNROLL for (uint distance = 1; distance < Own::COUNT; distance *= 2) {
      UNROLL for (uint i = 0; i < Own::COUNT; ++i) {
        if ((i & distance) != 0) continue;
        const float low = own[i];
        own[i] = low + own[i | distance];
        own[i | distance] = low - own[i | distance];
      }
    }
    UNROLL for (uint distance = 1; distance < LANES && 2 * distance < SIZE; distance *= 2) {
      const float sign = (lane & distance) == 0 ? 1.0f : -1.0f;
      UNROLL for (uint i = 0; i < Own::COUNT; ++i) {
        own[i] = fma(own[i], sign, simd_shuffle_xor(own[i], ushort(distance)));
      }
    }
  }

  // A thread takes a column of the matrix, for all of the vectors.
  INLINE static void multiply(const threadgroup float* vectors,
                              const device float* matrix,
                              threadgroup float* products,
                              uint thread_index) {
    NO_UNROLL for (uint column = thread_index; column < SIZE; column += SIMDGROUPS * LANES) {
      float sums[VECTORS];
      UNROLL for (uint v = 0; v < VECTORS; ++v) { sums[v] = 0.0f; }
      NO_UNROLL for (uint first = 0; first < SIZE; first += BATCH) {
        const device float* entries = matrix + first * SIZE + column;
        UNROLL for (uint j = 0; j < BATCH; ++j) {
          const float entry = entries[j * SIZE];
          UNROLL for (uint v = 0; v < VECTORS; ++v) {
            sums[v] = fma(entry, (vectors + first * VECTORS)[j * VECTORS + v], sums[v]);
          }
        }
      }
      UNROLL for (uint v = 0; v < VECTORS; ++v) { products[v * SIZE + column] = sums[v]; }
    }
  }

  // Places beyond SIZE end as zeros.
  INLINE static void mix(thread float* own,
                         const device float* matrix,
                         threadgroup float* room,
                         uint simdgroup,
                         uint lane) {
    const bool has_vector = simdgroup < VECTORS;
    if (IS_SYLVESTER) {
      if (has_vector) butterflies(own, lane);
      UNROLL for (uint i = 0; i < Own::COUNT; ++i) { own[i] = Own::has(i, lane) ? own[i] : 0.0f; }
      return;
    }
    UNROLL for (uint i = 0; i < Own::COUNT; ++i) {
      if (has_vector && Own::has(i, lane)) {
        room[Own::coordinate(i, lane) * VECTORS + simdgroup] = own[i];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    threadgroup float* products = room + VECTORS * SIZE;
    multiply(room, matrix, products, simdgroup * LANES + lane);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (uint i = 0; i < Own::COUNT; ++i) {
      const bool has = has_vector && Own::has(i, lane);
      own[i] = has ? products[simdgroup * SIZE + Own::coordinate(i, lane)] : 0.0f;
    }
  }
};

// Readies a query for `mix`, which takes it into the space of the keys' codes. Returns the lane's
// part of its score against the mean key.
template <typename Rotate, typename T>
INLINE float read_query(thread float* own,
                        const device T* query,
                        const device float* mean,
                        const device float* gain,
                        const device float* rotation,
                        float scale,
                        uint lane) {
  using Own = typename Rotate::Own;
  float gains[Own::COUNT];
  float mean_score = 0.0f;
  UNROLL for (uint i = 0; i < Own::COUNT; ++i) {
    const uint coordinate = Own::clamped(i, lane);
    const float value = float(query[coordinate]) * scale;
    const float product = value * mean[coordinate];
    mean_score += Own::has(i, lane) ? product : 0.0f;
    own[i] = value * Rotate::factor(rotation, coordinate);
    gains[i] = gain[coordinate];
  }
  // A division may branch, which would keep the loads after it waiting.
  UNROLL for (uint i = 0; i < Own::COUNT; ++i) { own[i] /= gains[i]; }
  return mean_score;
}
