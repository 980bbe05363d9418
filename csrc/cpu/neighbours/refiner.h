// The exact stage: measures candidates in float64, and keeps each query's k best so
// far in the results themselves.
#pragma once

#include <mutex>

#include "cpu/neighbours/measure.h"

namespace nk::neighbours {

// Rows of the reference that a query has not met yet. Merging overwrites `ids`.
struct Candidates {
  int64_t query;
  int32_t* ids;
  int64_t count;
};

// One for each worker.
class Refiner {
 public:
  static constexpr int64_t kMostTogether = 64;

  // Workers that may merge into the same query share a `guard`.
  Refiner(const Problem& problem, int64_t most_candidates, std::mutex* guard = nullptr);

  // Empties the results of queries [begin, end).
  static void open(const Problem& problem, int64_t begin, int64_t end);

  // Adds candidates to a query's results. Returns the k-th distance so far, or infinity.
  double merge(Candidates candidates);

  // The same for up to kMostTogether queries, which then share the cached parts of long rows.
  void merge(Candidates* batch, int64_t size);

  // Completes a query's results, its Hill estimate included.
  static void close(const Problem& problem, int64_t query);

 private:
  template <class Real>
  double merge_as(Candidates* batch, int64_t size);
  template <class Real>
  void drop_sure_ties(Candidates& candidates);
  template <class Real>
  double keep_best(const Candidates& candidates);
  template <class Real>
  Real* distances() const {
    return reinterpret_cast<Real*>(+distances_);
  }

  std::unique_lock<std::mutex> lock() const {
    return guard_ ? std::unique_lock(*guard_) : std::unique_lock<std::mutex>();
  }

  const Problem& problem_;
  std::mutex* guard_;
  int64_t most_candidates_, room_, together_, unchecked_work_ = 0;
  Buffer<double> sums_;
  Buffer<char> distances_;  // of the results' type, since ties are judged after rounding
  Buffer<int32_t> ids_;
  Buffer<uint32_t> order_;  // and then the sort's scratch space
};

}  // namespace nk::neighbours
