// The filter for scores that bound a pair's value from below only. A query measures its most
// promising points first, and its k-th exact value so far then rules out the rest.
#pragma once

#include <memory>
#include <optional>

#include "cpu/neighbours/problem.h"

namespace nk::neighbours {

// A point whose exact value is v has a score of at most gain·(v + slack)² + offset, or of that
// without the square.
struct Ceiling {
  bool squared;
  double gain, slack, offset;
};

// Lower bounds for a batch of queries. One worker owns it.
class Scorer {
 public:
  virtual ~Scorer() = default;

  // Gives `slot` to a query; both count up one by one. Returns nothing if the query is unusable.
  virtual std::optional<Ceiling> start(int64_t slot, int64_t query) = 0;

  // Scores points [begin, end) for `count` slots from `slot` on, in rows that are `ld` apart.
  // `begin` is a multiple of kScreenedTogether, and the rows have room up to the next one. A score
  // may be NaN only if its point is unusable.
  virtual void score(int64_t slot, int64_t count, int64_t begin, int64_t end, float* scores,
                     int64_t ld) = 0;

  // Replaces some of those scores with dearer, tighter ones, if `Screening::sharpens`.
  virtual void sharpen(int64_t /*slot*/, const int32_t* /*ids*/, int64_t /*count*/, float*) {}
};

constexpr int64_t kScreenedTogether = 32;

struct Screening {
  std::function<std::unique_ptr<Scorer>(int64_t slots)> make_scorer;
  int64_t group;  // the most slots in one call of `score`
  int64_t block;  // and the most points
  bool sharpens;
  const bool* excluded;  // [points], or null
};

void screen(const Problem& problem, const Screening& screening, int workers);

}  // namespace nk::neighbours
