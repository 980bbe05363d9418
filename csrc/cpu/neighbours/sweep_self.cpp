// A self-search that scores each pair once, for the queries at both ends.
//
// The rows are cut into spans, and those into groups. A group is scored against itself in full, to
// seed its lists. A task owns one or two whole spans, because lists that move between cores cost
// more than the arithmetic.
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
        spans_(round_up(ceil_div(count_, kMostInSpan), 2 * workers)),
        span_(round_up(ceil_div(count_, spans_), kTileColumns)),
        quantiser_(problem.queries, problem.metric),
        panels_(count_, width_),
        lists_(problem, quantiser_, Panels::error(width_), round_up(count_, kTileColumns)) {
    // Seeding scores each pair twice but selects faster; the costs balance near this size.
    const int64_t wanted = std::max<int64_t>(128, 10000 * (problem.k + 4) / (width_ + 8));
    group_ = round_up(ceil_div(span_, ceil_div(span_, wanted)), kTileColumns);
    for (int i = 0; i < workers; ++i) sweepers_.emplace_back(problem, group_, block_);
    std::fill(lists_.limits() + count_, lists_.limits() + round_up(count_, kTileColumns), 0.f);
  }

  void run() {
    parallel_tasks(spans_, workers_,
                   [&](int64_t span, int worker) { search_within(rows(span), sweepers_[worker]); });
    // A round-robin tournament: a round's pairs share no span, so the locks are seldom contended.
    std::vector<std::mutex> locks(spans_);
    const int64_t rounds = spans_ - 1, pairs = spans_ / 2;
    parallel_tasks(rounds * pairs, workers_, [&](int64_t task, int worker) {
      const int64_t round = task / pairs, pair = task % pairs, one = (round + pair) % rounds;
      const int64_t other = pair ? (round + rounds - pair) % rounds : rounds;
      const std::scoped_lock lock(locks[one], locks[other]);
      sweep(rows(std::min(one, other)), rows(std::max(one, other)), sweepers_[worker]);
    });
    const int64_t batch = std::min(Refiner::kMostTogether, ceil_div(count_, workers_));
    parallel_tasks(ceil_div(count_, batch), workers_, [&](int64_t task, int worker) {
      const int64_t begin = task * batch, end = std::min(count_, begin + batch);
      lists_.finish(begin, end, sweepers_[worker].refiner);
      for (int64_t row = begin; row < end; ++row) Refiner::close(problem_, row);
    });
  }

 private:
  static constexpr int64_t kMostInSpan = 4096;

  struct Rows {
    int64_t begin, end;
  };

  Rows rows(int64_t span) const {
    return {std::min(count_, span * span_), std::min(count_, (span + 1) * span_)};
  }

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
  const int64_t block_, spans_, span_;
  int64_t group_;
  const Quantiser quantiser_;
  Panels panels_;
  Shortlists lists_;
  std::vector<Sweeper> sweepers_;
};

}  // namespace

void sweep_self(const Problem& problem, int workers) { SelfSweep(problem, workers).run(); }

}  // namespace nk::neighbours
