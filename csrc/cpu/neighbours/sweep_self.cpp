// A self-search that scores each pair once, for the queries at both ends.
//
// The rows are cut into spans, and those into groups. A group is scored against itself in full, to
// seed its lists.
#include <vector>

#include "cpu/neighbours/search.h"
#include "cpu/neighbours/sweep.h"
#include "cpu/threads.h"

namespace nk::neighbours {
namespace {

class SelfSweep {
 public:
  SelfSweep(const Problem& problem, int workers)
      : problem_(problem),
        count_(problem.queries.count),
        width_(problem.queries.width),
        workers_(workers),
        block_(block_size(width_)),
        spans_(count_, workers),
        quantiser_(problem),
        panels_(count_, width_),
        lists_(problem, quantiser_, Panels::error(quantiser_, width_),
               round_up(count_, kTileColumns)) {
    // Seeding scores each pair twice but selects faster; the costs balance near this size.
    const int64_t wanted = std::max<int64_t>(128, 10000 * (problem.k + 4) / pair_cost(width_));
    group_ = round_up(ceil_div(spans_.size(), ceil_div(spans_.size(), wanted)), kTileColumns);
    for (int i = 0; i < workers; ++i) sweepers_.emplace_back(problem, group_, block_);
    std::fill(lists_.limits() + count_, lists_.limits() + round_up(count_, kTileColumns), 0.f);
  }

  void run() {
    parallel_tasks(spans_.count(), workers_, [&](int64_t span, int worker) {
      search_within(spans_[span], sweepers_[worker]);
    });
    spans_.each_pair(workers_, [&](Rows left, Rows right, int worker) {
      sweep(left, right, sweepers_[worker]);
    });
    const int64_t batch = std::min(Refiner::kMostTogether, ceil_div(count_, workers_));
    parallel_tasks(ceil_div(count_, batch), workers_, [&](int64_t task, int worker) {
      const int64_t begin = task * batch, end = std::min(count_, begin + batch);
      lists_.finish(begin, end, sweepers_[worker].refiner);
      for (int64_t row = begin; row < end; ++row) Refiner::close(problem_, row);
    });
  }

 private:
  void search_within(Rows span, Sweeper& sweeper) {
    Refiner::open(problem_, span.begin, span.end);
    for (int64_t begin = span.begin; begin < span.end; begin += group_) {
      const int64_t end = std::min(span.end, begin + group_);
      panels_.pack(problem_.queries, quantiser_, begin, end, begin);
      for (int64_t row = begin; row < end; row += kTileRows) {
        sweeper.tile.score(panels_, row, panels_, begin, end);
        sweeper.seed(lists_, row, row, std::min<int64_t>(kTileRows, end - row),
                     panels_.squared_norms() + row, begin);
      }
      problem_.advance((end - begin) * (end - begin));
      sweep({span.begin, begin}, {begin, end}, sweeper);
    }
  }

  // `left` comes before `right`, so it is a whole number of tiles.
  void sweep(Rows left, Rows right, Sweeper& sweeper) {
    const float* limits = lists_.limits();
    for (int64_t first = right.begin; first < right.end; first += block_) {
      const int64_t last = std::min(right.end, first + block_);
      for (int64_t row = left.begin; row < left.end; row += kTileRows) {
        sweeper.tile.score(panels_, row, panels_, first, last);
        sweeper.tile.scan(
            kTileRows,
            [=](int64_t i) {
              return [=, own = broadcast(limits[row + i])](int64_t j) {
                return greater(own, load(limits + first + j));
              };
            },
            [&](int64_t i, int64_t j, float score) {
              lists_.offer(row + i, score, static_cast<int32_t>(first + j), sweeper.refiner);
              lists_.offer(first + j, score, static_cast<int32_t>(row + i), sweeper.refiner);
            });
      }
      problem_.advance(2 * (left.end - left.begin) * (last - first));
    }
  }

  const Problem& problem_;
  const int64_t count_, width_;
  const int workers_;
  const int64_t block_;
  const Spans spans_;
  int64_t group_;
  const Quantiser quantiser_;
  Panels panels_;
  Shortlists lists_;
  std::vector<Sweeper> sweepers_;
};

}  // namespace

void sweep_self(const Problem& problem, int workers) { SelfSweep(problem, workers).run(); }

}  // namespace nk::neighbours
