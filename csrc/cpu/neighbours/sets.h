// Shares the threads among a batch of point sets.
#pragma once

#include "cpu/neighbours/problem.h"
#include "cpu/threads.h"

namespace nk::neighbours {

// Work is roughly in processor cycles.
constexpr double kLeastPerWorker = 2e4, kLargeSet = 1e8;

inline int useful_workers(double work) {
  return static_cast<int>(std::clamp<double>(work / kLeastPerWorker, 1, thread_count()));
}

// Calls body(begin, end, workers) on ranges of the sets. `work` is a set's cost. Small sets take
// one thread each for as long as that keeps every thread busy; the rest share them all.
template <class Body>
void for_each_set(int64_t sets, double work, Body body) {
  const int workers = useful_workers(sets * work), within = useful_workers(work);
  const int64_t alone = within == 1 ? sets : work < kLargeSet ? sets - sets % workers : 0;
  const auto batch = static_cast<int64_t>(1 + kLeastPerWorker / work);
  parallel_tasks(ceil_div(alone, batch), workers, [&](int64_t task, int) {
    body(task * batch, std::min(alone, (task + 1) * batch), 1);
  });
  for (int64_t set = alone; set < sets; ++set) body(set, set + 1, within);
}

}  // namespace nk::neighbours
