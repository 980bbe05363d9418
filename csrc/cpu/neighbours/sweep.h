// What the searches that score every pair have in common.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/neighbours/score_tile.h"
#include "cpu/neighbours/shortlists.h"
#include "cpu/threads.h"

namespace nk::neighbours {

// The most points that a tile sweeps at once, so that their panels stay in L2.
inline int64_t block_size(int64_t width) {
  const int64_t fitting = (384 << 10) / (2 * width + 8);
  return std::clamp<int64_t>(fitting - fitting % 64, 64, 512);
}

// What scoring a pair costs beside selecting, in features scored with VNNI.
inline int64_t pair_cost(int64_t width) { return (width + 8) * (has_vnni() ? 1 : 2); }

struct Rows {
  int64_t begin, end;
};

// The rows of a self-search, cut into whole tiles. A task owns one or two whole spans, because
// lists that move between cores cost more than the arithmetic.
class Spans {
 public:
  Spans(int64_t rows, int workers)
      : rows_(rows),
        count_(round_up(ceil_div(rows, kMostInSpan), 2 * workers)),
        size_(round_up(ceil_div(rows, count_), kTileColumns)) {}

  int64_t count() const { return count_; }
  int64_t size() const { return size_; }
  Rows operator[](int64_t span) const {
    return {std::min(rows_, span * size_), std::min(rows_, (span + 1) * size_)};
  }

  // Calls body(earlier, later, worker) for each pair of spans, as a round-robin tournament: a
  // round's pairs share no span, so the locks are seldom contended.
  template <class Body>
  void each_pair(int workers, Body body) const {
    std::vector<std::mutex> locks(count_);
    const int64_t rounds = count_ - 1, pairs = count_ / 2;
    parallel_tasks(rounds * pairs, workers, [&](int64_t task, int worker) {
      const int64_t round = task / pairs, pair = task % pairs, one = (round + pair) % rounds;
      const int64_t other = pair ? (round + rounds - pair) % rounds : rounds;
      const std::scoped_lock lock(locks[one], locks[other]);
      body((*this)[std::min(one, other)], (*this)[std::max(one, other)], worker);
    });
  }

 private:
  static constexpr int64_t kMostInSpan = 4096;

  int64_t rows_, count_, size_;
};

// A worker's scratch memory.
struct Sweeper {
  Sweeper(const Problem& problem, int64_t seeded, int64_t block, std::mutex* guard = nullptr)
      : self(problem.self),
        tile(std::max(seeded, block), block),
        refiner(problem, Shortlists::capacity(problem), guard) {}

  // The tile holds the scores of `rows` queries from `query` on, against the points from `first`
  // on.
  void exclude_own(int64_t query, int64_t rows, int64_t first) {
    for (int64_t i = 0; self && i < rows; ++i)
      if (const int64_t own = query + i - first; own >= 0 && own < tile.columns())
        tile.row(i)[own] = kNaN;
  }

  // Starts the lists from `slot` on with those scores.
  void seed(Shortlists& lists, int64_t slot, int64_t query, int64_t rows,
            const float* squared_norms, int64_t first) {
    exclude_own(query, rows, first);
    for (int64_t i = 0; i < rows; ++i) {
      lists.start(slot + i, query + i, squared_norms[i]);
      lists.seed(slot + i, tile.row(i), tile.columns(), first, nullptr, refiner);
    }
  }

  bool self;
  ScoreTile tile;
  Refiner refiner;
};

}  // namespace nk::neighbours
