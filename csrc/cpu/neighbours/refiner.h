// The exact stage: measures candidates by subtraction in float64, and keeps each query's k best so
// far in the results themselves.
#pragma once

#include <mutex>

#include "cpu/neighbours/problem.h"

namespace nk::neighbours {

// One for each worker.
class Refiner {
 public:
  // Workers that may merge into the same query share a `guard`.
  Refiner(const Problem& problem, int64_t most_candidates, std::mutex* guard = nullptr);

  // Empties the lists of queries [begin, end).
  static void open(const Problem& problem, int64_t begin, int64_t end);

  // Adds the reference rows `ids`, which it may reorder, to a query's list. Returns the k-th
  // distance so far, or infinity.
  double merge(int64_t query, int32_t* ids, int64_t count);

  // Completes a query's results, its Hill estimate included.
  static void close(const Problem& problem, int64_t query, bool finite);

 private:
  template <class T>
  double merge_as(int64_t query, int32_t* ids, int64_t count);
  template <class T>
  void measure(int64_t query, const int32_t* ids, int64_t count);
  template <class Real>
  Real* distances() const {
    return reinterpret_cast<Real*>(+distances_);
  }

  const Problem& problem_;
  std::mutex* guard_;
  int64_t room_, unchecked_work_ = 0;
  Buffer<double> query_, squares_;
  Buffer<char> distances_;  // of the results' type, since ties are judged after rounding
  Buffer<int32_t> ids_;
  Buffer<uint32_t> order_, scratch_;
};

}  // namespace nk::neighbours
