// What the two searches that score every pair have in common.
#pragma once

#include <algorithm>

#include "cpu/neighbours/score_tile.h"
#include "cpu/neighbours/shortlists.h"

namespace nk::neighbours {

// The most points that a tile sweeps at once, so that their panels stay in L2.
inline int64_t block_size(int64_t width) {
  const int64_t fitting = (384 << 10) / (2 * width + 8);
  return std::clamp<int64_t>(fitting - fitting % 64, 64, 512);
}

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
