// A panel is as many packed rows as a vector has lanes, read side by side with one row to a lane.
// Decoding then does the same to every lane, and a product needs no sum across lanes.
#pragma once

#include <algorithm>

#include "simd/by_row.h"

namespace metalq {

using simd::Bytes;
using simd::Floats;
using simd::Halves;
using simd::Ints;
using simd::kLanes;
using simd::Quad;
using simd::Words;

// How vectors hold their rows' bytes. Only work on each byte alone suits every order. A Quad is
// loaded by lane or by row, and simd::pair_rows turns the first of those into the last.
enum class Order { kByLane, kByRow, kByPair };

struct Panel {
  const uint8_t* first;
  ptrdiff_t stride;

  METALQ_INLINE Panel from(ptrdiff_t offset) const { return {first + offset, stride}; }
  METALQ_INLINE Panel below(int panels) const { return from(panels * kLanes * stride); }

  // Bytes `offset` to `offset + 15` of each row. Words that go unused cost nothing.
  METALQ_INLINE Quad quad(ptrdiff_t offset, Order order = Order::kByLane) const {
    if (order == Order::kByRow) return simd::load_by_row(first + offset, stride);
    return simd::load_quad(first + offset, stride);
  }
};

// Copies `bytes` bytes from each of fewer rows than a panel has, or from rows too short for a whole
// load, into rows of `padded_bytes` at `zeros`, so that nothing is read past the end of a tensor.
inline Panel pad_panel(
    Panel source, int rows, int64_t bytes, uint8_t* zeros, int64_t padded_bytes) {
  for (int row = 0; row < rows; ++row) {
    std::memcpy(zeros + row * padded_bytes, source.first + row * source.stride, bytes);
  }
  return {zeros, padded_bytes};
}

// Hardware prefetchers do not follow many short rows at once, so while some panels are read across
// their rows, what lies after them is fetched in address order at the same pace.
class Prefetcher {
 public:
  Prefetcher(Panel first, int panels)
      : next_(reinterpret_cast<uintptr_t>(first.first) +
              std::max(panels * kLanes * first.stride, kLeastLead)) {}

  // Keeps up with this many bytes of each row of one panel.
  METALQ_INLINE void advance(int bytes_per_row) {
    const int bytes = kLanes * bytes_per_row;
    for (int offset = 0; offset < bytes; offset += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + offset), 0, kSecondLevel);
    }
    next_ += bytes;
  }

 private:
  static constexpr int kCacheLine = 64;
  static constexpr int kSecondLevel = 2;
  static constexpr ptrdiff_t kLeastLead = 4096;  // covers the latency of memory

  uintptr_t next_;  // may pass the end of the tensor, which a prefetch tolerates
};

}  // namespace metalq
