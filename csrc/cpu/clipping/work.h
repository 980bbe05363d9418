// Threading for the clipping kernels. The order of every sum follows from the shapes alone, so
// results do not depend on the thread count.
#pragma once

#include <numeric>
#include <vector>

#include "cpu/clipping/axes.h"
#include "cpu/threads.h"

namespace nk {

constexpr double kElementsPerThread = 16384;
constexpr int kRunsPerThread = 8;

// Threads worth waking for a job that touches about this many elements.
inline int workers_for(double elements) {
  return static_cast<int>(std::clamp<double>(elements / kElementsPerThread, 1, thread_count()));
}

// totals[b] = Σ part(b, i) over i in [0, parts), with each part touching about `elements`.
template <class Total, class Part>
void sum_parts(Total* totals, int64_t samples, int64_t parts, double elements, Part&& part) {
  std::vector<Total> results(samples * parts);
  const int64_t count = results.size();
  const int workers = workers_for(elements * count);
  // A thread keeps to consecutive samples for a while, as a part may fetch the next one's memory.
  const int64_t run = std::max<int64_t>(1, count / (kRunsPerThread * workers));
  parallel_tasks(ceil_div(count, run), workers, [&](int64_t task, int) {
    for (int64_t i = task * run; i < std::min(count, (task + 1) * run); ++i)
      results[i] = part(i / parts, i % parts);
  });
  for (int64_t b = 0; b < samples; ++b)
    totals[b] =
        std::accumulate(results.begin() + b * parts, results.begin() + (b + 1) * parts, Total{});
}

}  // namespace nk
