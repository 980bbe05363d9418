// Shares the threads among a batch of point sets.
#pragma once

#include "cpu/neighbours/problem.h"
#include "cpu/threads.h"

namespace nk::neighbours {

// Calls body(begin, end, workers) on ranges of the sets. `work` is a set's cost, roughly in
// processor cycles. Small sets take one thread each for as long as that keeps every thread busy;
// the rest share them all.
template <class Body>
void for_each_set(int64_t sets, double work, Body body) {
  constexpr double kLeastPerWorker = 2e4, kSmallSet = 1e8;
  const auto useful = [](double cycles) {
    return static_cast<int>(std::clamp<double>(cycles / kLeastPerWorker, 1, thread_count()));
  };
  const int workers = useful(sets * work), within = useful(work);
  const int64_t alone = within == 1 ? sets : work < kSmallSet ? sets - sets % workers : 0;
  const auto batch = static_cast<int64_t>(1 + kLeastPerWorker / work);
  parallel_tasks(ceil_div(alone, batch), workers, [&](int64_t task, int) {
    body(task * batch, std::min(alone, (task + 1) * batch), 1);
  });
  for (int64_t set = alone; set < sets; ++set) body(set, set + 1, within);
}

}  // namespace nk::neighbours
