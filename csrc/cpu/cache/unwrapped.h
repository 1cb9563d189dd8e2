// Neighbouring positions of a ring, in one piece. A kernel's blocks then need not end where the
// ring does, so its sums do not depend on the slots that a sequence happens to have.
#pragma once

#include <cstring>

#include "../kernels.h"
#include "../scratch.h"

namespace metalq::kv {

class Unwrapped {
 public:
  // `rings` is [heads, capacity, row_bytes]. The rows are copied only if they wrap.
  Unwrapped(const void* rings,
            int64_t head,
            int64_t capacity,
            int64_t row_bytes,
            int64_t slot,
            int64_t count)
      : copy_(slot + count > capacity ? count * row_bytes : 0) {
    const uint8_t* ring = static_cast<const uint8_t*>(rings) + head * capacity * row_bytes;
    data_ = ring + slot * row_bytes;
    if (slot + count <= capacity) return;
    const int64_t before = (capacity - slot) * row_bytes;
    std::memcpy(copy_.data(), data_, before);
    std::memcpy(copy_.data() + before, ring, count * row_bytes - before);
    data_ = copy_.data();
  }

  const uint8_t* data() const { return data_; }

 private:
  Scratch<uint8_t, 1> copy_;
  const uint8_t* data_;
};

}  // namespace metalq::kv
