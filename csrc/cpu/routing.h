// Sorts entries by expert, and shares the experts' work among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "kernels.h"
#include "parallel.h"

namespace metalq {

// An entry is one of a token's `top_k` choices of expert. An id that names none drops its entry.
struct Choices {
  const int64_t* ids;  // [tokens, top_k]
  int64_t tokens;
  int64_t top_k;
  int64_t experts;
  // For a wave, [experts]: where each one's matrices are, or -1 to leave its entries alone.
  const int32_t* slots = nullptr;
};

inline bool is_kept(int64_t id, const Choices& choices) {
  return id >= 0 && id < choices.experts;
}

inline int64_t slot_of(int64_t expert, const Choices& choices) {
  return choices.slots ? choices.slots[expert] : expert;
}

inline bool is_served(int64_t id, const Choices& choices) {
  return is_kept(id, choices) && slot_of(id, choices) >= 0;
}

// Entries that chose one expert, few enough to be multiplied as one tile.
struct Run {
  static constexpr int64_t kMostEntries = 64;

  int64_t expert;
  const int64_t* entries;
  int64_t count;
};

// The entries that are served, in (expert, entry) order.
class Routing {
 public:
  explicit Routing(const Choices& choices) {
    const int64_t entries = choices.tokens * choices.top_k;
    std::vector<int64_t> next(choices.experts + 1);
    for (int64_t entry = 0; entry < entries; ++entry) {
      if (is_served(choices.ids[entry], choices)) ++next[choices.ids[entry] + 1];
    }
    for (int64_t expert = 0; expert < choices.experts; ++expert) next[expert + 1] += next[expert];
    order_.resize(next.back());
    for (int64_t expert = 0; expert < choices.experts; ++expert) {
      add_runs(expert, next[expert], next[expert + 1]);
    }
    for (int64_t entry = 0; entry < entries; ++entry) {
      if (is_served(choices.ids[entry], choices)) order_[next[choices.ids[entry]]++] = entry;
    }
    // The longest go first, so that the threads finish together.
    std::sort(runs_.begin(), runs_.end(), [](const Run& a, const Run& b) {
      return a.count != b.count ? a.count > b.count : a.entries < b.entries;
    });
  }
  Routing(const Routing&) = delete;

  const std::vector<Run>& runs() const { return runs_; }

 private:
  void add_runs(int64_t expert, int64_t begin, int64_t end) {
    for (int64_t left = divide_up(end - begin, Run::kMostEntries); left > 0; --left) {
      runs_.push_back({expert, order_.data() + begin, divide_up(end - begin, left)});
      begin += runs_.back().count;
    }
  }

  std::vector<int64_t> order_;
  std::vector<Run> runs_;
};

// Calls worker(run, pool) for every run, with one copy of `worker` for each thread. While there are
// runs to go round, a thread takes whole ones; the threads share each of the last few.
template <class Worker>
void for_each_run(const Routing& routing, ThreadPool pool, Worker worker) {
  const std::vector<Run>& runs = routing.runs();
  const size_t whole = runs.size() / pool.threads * pool.threads;
  std::atomic<size_t> next{0};
  if (whole > 0) {
    parallel_for(pool, pool.threads, kCyclesWorthAThread, [&](int64_t, int64_t) {
      Worker own = worker;
      for (size_t i = next++; i < whole; i = next++) own(runs[i], kThisThread);
    });
  }
  for (size_t i = whole; i < runs.size(); ++i) worker(runs[i], pool);
}

}  // namespace metalq
