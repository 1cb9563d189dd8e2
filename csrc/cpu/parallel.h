// Runs a lambda on the caller's thread pool.
#pragma once

#include <algorithm>
#include <atomic>

#include "kernels.h"
#include "scratch.h"

namespace metalq {

constexpr int64_t divide_up(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

constexpr int64_t kCyclesWorthAThread = 6000;

constexpr ThreadPool kThisThread = {nullptr, 1};

// Calls body(begin, end) on ranges that cover [0, count). An item costs about `item_cycles`.
template <class Body>
void parallel_for(ThreadPool pool, int64_t count, int64_t item_cycles, Body body) {
  const int64_t grain = divide_up(kCyclesWorthAThread, item_cycles + 1);
  if (count <= grain || pool.threads == 1) return body(0, count);
  const RangeBody call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  pool.run(count, grain, call, &body);
}

// Like parallel_for, for work whose pace differs: by format, by kind of core, or because a thread
// woke late. A thread takes pieces of its own share in order, which keeps its prefetches useful,
// and then helps its neighbours. Pieces start at multiples of `multiple`.
template <class Body>
void balanced_for(
    ThreadPool pool, int64_t count, int64_t multiple, int64_t item_cycles, Body body) {
  const int64_t piece = multiple * divide_up(kCyclesWorthAThread / 2, multiple * item_cycles + 1);
  const int64_t pieces = divide_up(count, piece);
  const int64_t threads = std::min<int64_t>(pool.threads, divide_up(pieces, 2));
  if (threads <= 1) return body(0, count);

  struct alignas(128) Share {  // a cache line of its own
    std::atomic<int64_t> next;
    int64_t end;
  };
  Scratch<Share, 2048> shares(threads);
  for (int64_t i = 0; i < threads; ++i) {
    shares[i].next.store(pieces * i / threads * piece, std::memory_order_relaxed);
    shares[i].end = std::min(pieces * (i + 1) / threads * piece, count);
  }
  const auto drain = [&](Share& share) {
    int64_t begin;
    while ((begin = share.next.fetch_add(piece, std::memory_order_relaxed)) < share.end) {
      body(begin, std::min(begin + piece, share.end));
    }
  };
  // Each look at another share is a cache miss, so a thread tries only a few.
  const int64_t stride = divide_up(threads, 4);
  parallel_for(pool, threads, kCyclesWorthAThread, [&](int64_t begin, int64_t end) {
    for (int64_t own = begin; own < end; ++own) drain(shares[own]);
    for (int64_t gap = stride; gap < threads; gap += stride) drain(shares[(begin + gap) % threads]);
  });
}

}  // namespace metalq
