// Runs a lambda on the caller's thread pool.
#pragma once

#include "kernels.h"

namespace metalq {

constexpr int64_t divide_up(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

constexpr int64_t kCyclesWorthAThread = 6000;

// Calls body(begin, end) on ranges that cover [0, count). An item costs about `item_cycles`.
template <class Body>
void parallel_for(ThreadPool pool, int64_t count, int64_t item_cycles, Body body) {
  const int64_t grain = divide_up(kCyclesWorthAThread, item_cycles + 1);
  if (count <= grain) return body(0, count);
  const RangeBody call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  pool(count, grain, call, &body);
}

}  // namespace metalq
