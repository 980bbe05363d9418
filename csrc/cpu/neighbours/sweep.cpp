// Searches that score every pair, one block of points at a time.
#include <numeric>
#include <vector>

#include "cpu/neighbours/search.h"
#include "cpu/neighbours/shortlists.h"
#include "cpu/neighbours/strip.h"
#include "cpu/threads.h"

namespace nk::neighbours {
namespace {

constexpr int64_t kMostSeeded = 16384;

// The most points that a strip sweeps at once: their panels stay in L2, and their scores in L1.
int64_t block_size(int64_t width) {
  const int64_t fitting = (256 << 10) / (2 * width + 8);
  return std::clamp<int64_t>(fitting - fitting % 64, 64, 512);
}

// Visits every block once, in no useful order: on sorted data, each block in turn could beat all
// those before it and fill the lists again.
int64_t scattering_stride(int64_t blocks) {
  int64_t stride = 1 + blocks * 618 / 1000;
  while (blocks && std::gcd(stride, blocks) != 1) ++stride;
  return stride;
}

struct Worker {
  Worker(const Problem& problem, int64_t seeded, int64_t block, std::mutex* guard = nullptr)
      : strip(std::max(seeded, block), block),
        refiner(problem, Shortlists::capacity(problem), guard) {}

  Strip strip;
  Refiner refiner;
};

// Seeds the lists from `slot` on with the strip's scores, for queries [query, query + rows) and the
// points from `first` on.
void seed(const Problem& problem, Worker& worker, Shortlists& lists, int64_t slot, int64_t query,
          int64_t rows, const float* squared_norms, int64_t first) {
  for (int64_t i = 0; i < rows; ++i) {
    float* scores = worker.strip.row(i);
    if (problem.self) scores[query + i - first] = kNaN;
    lists.start(slot + i, query + i, squared_norms[i]);
    lists.seed(slot + i, scores, worker.strip.columns(), first, nullptr, worker.refiner);
  }
}

// A self-search. Each query is seeded from its own group of blocks; every other pair of blocks is
// scored once, for the queries on both sides.
class SelfSweep {
 public:
  SelfSweep(const Problem& problem, int workers)
      : problem_(problem),
        count_(problem.queries.count),
        threads_(workers),
        frame_(problem.queries),
        panels_(count_, problem.queries.width) {
    const int64_t width = problem.queries.width;
    // Seeding scores each pair twice but selects faster; the costs balance near this size.
    const int64_t wanted = std::min(kMostSeeded, 3500 * (problem.k + 4) / (width + 8));
    const int64_t groups = std::max<int64_t>(1, count_ / std::max<int64_t>(wanted, 128));
    const int64_t size = pieces(count_, std::max(groups, pieces(count_, kMostSeeded)));
    const int64_t most = std::min(block_size(width), padded(pieces(count_, 4 * workers), 64));
    block_ = padded(pieces(size, pieces(size, most)), std::lcm(kTileColumns, kSeeded));
    group_ = padded(size, block_);
    for (int i = 0; i < workers; ++i) workers_.emplace_back(problem, group_, block_);
  }

  void run() {
    in_parallel(kPacked, [&](int64_t begin, int64_t end, int) {
      panels_.pack(problem_.queries, frame_, begin, end, begin);
      problem_.job.check();
    });
    group_ >= count_ ? run_one_group() : run_groups();
  }

 private:
  static constexpr int64_t kPacked = 64, kSeeded = 16, kFinished = 64;

  template <class Body>
  void in_parallel(int64_t rows, Body body) {
    parallel_tasks(pieces(count_, rows), threads_, [&](int64_t task, int worker) {
      body(task * rows, std::min(count_, (task + 1) * rows), worker);
    });
  }

  Shortlists make_lists(int64_t slots) const {
    return {problem_, frame_, Panels::error(problem_.queries.width), slots};
  }

  void run_one_group() {
    std::vector<Shortlists> lists;
    for (int i = 0; i < threads_; ++i) lists.push_back(make_lists(kSeeded));
    in_parallel(kSeeded, [&](int64_t begin, int64_t end, int worker) {
      seed_rows(begin, end, lists[worker], 0, workers_[worker]);
      finish_rows(begin, end, lists[worker], 0, workers_[worker]);
    });
  }

  void run_groups() {
    const int64_t slots = padded(count_, kTileColumns), blocks = pieces(count_, block_);
    Shortlists lists = make_lists(slots);
    std::fill(lists.limits() + count_, lists.limits() + slots, 0.f);
    in_parallel(kSeeded, [&](int64_t begin, int64_t end, int worker) {
      seed_rows(begin, end, lists, begin, workers_[worker]);
    });
    // Pairs with the same sum of block numbers share no block, so the locks are seldom contended.
    std::vector<std::mutex> locks(blocks);
    const int64_t stride = scattering_stride(blocks);
    parallel_tasks(blocks * blocks, threads_, [&](int64_t task, int worker) {
      const int64_t a = task % blocks, b = (task / blocks * stride + blocks - a) % blocks;
      if (a * block_ / group_ >= b * block_ / group_) return;
      const std::scoped_lock lock(locks[a], locks[b]);
      sweep(a * block_, b * block_, lists, workers_[worker]);
    });
    in_parallel(kFinished, [&](int64_t begin, int64_t end, int worker) {
      finish_rows(begin, end, lists, begin, workers_[worker]);
    });
  }

  void seed_rows(int64_t begin, int64_t end, Shortlists& lists, int64_t slot, Worker& worker) {
    const int64_t first = begin - begin % group_, last = std::min(count_, first + group_);
    Refiner::open(problem_, begin, end);
    for (int64_t row = begin; row < end; row += kTileRows) {
      worker.strip.score(panels_, row, panels_, first, last);
      seed(problem_, worker, lists, slot + row - begin, row,
           std::min<int64_t>(kTileRows, end - row), panels_.squared_norms() + row, first);
    }
    problem_.job.advance((end - begin) * (last - first));
  }

  // Block `first_row` comes before block `first`, so it is whole.
  void sweep(int64_t first_row, int64_t first, Shortlists& lists, Worker& worker) {
    const int64_t last = std::min(count_, first + block_);
    const float* limits = lists.limits();
    for (int64_t row = first_row; row < first_row + block_; row += kTileRows) {
      worker.strip.score(panels_, row, panels_, first, last);
      worker.strip.scan(
          kTileRows,
          [=](int64_t i) {
            return [=, own = broadcast(limits[row + i])](int64_t j) {
              return greater(own, load(limits + first + j));
            };
          },
          [&](int64_t i, int64_t j, float score) {
            lists.offer(row + i, score, static_cast<int32_t>(first + j), worker.refiner);
            lists.offer(first + j, score, static_cast<int32_t>(row + i), worker.refiner);
          });
    }
    problem_.job.advance(2 * block_ * (last - first));
  }

  void finish_rows(int64_t begin, int64_t end, Shortlists& lists, int64_t slot, Worker& worker) {
    for (int64_t row = begin; row < end; ++row) {
      lists.finish(slot + row - begin, worker.refiner);
      Refiner::close(problem_, row, !std::isnan(panels_.squared_norms()[row]));
    }
  }

  const Problem& problem_;
  const int64_t count_;
  const int threads_;
  const Frame frame_;
  Panels panels_;
  int64_t block_, group_;
  std::vector<Worker> workers_;
};

// A search of a separate reference set, which is packed a block at a time and never whole. A task
// is a batch of queries and a part of the reference; there is one part unless queries are few.
class ReferenceSweep {
 public:
  ReferenceSweep(const Problem& problem, int workers)
      : problem_(problem), threads_(workers), frame_(problem.reference) {
    const int64_t queries = problem.queries.count, points = problem.reference.count;
    const int64_t width = problem.queries.width;
    // Every batch packs the reference again, which costs as much as scoring about 30 queries.
    const int64_t batches = padded(pieces(queries, 1024), workers);
    const bool split = queries < 256 * workers && points > workers * (32 * problem.k + 4096);
    batch_ = padded(pieces(queries, split ? pieces(queries, 1024) : batches), kTileRows);
    part_ = pieces(points, split ? workers : 1);
    block_ = std::min(block_size(width), padded(part_, 64));
    const int64_t fitting = std::max(4 * problem.k, (512 << 10) / (2 * width + 40));
    seeded_ = std::min(padded(std::min(fitting, kMostSeeded), 64), part_);
  }

  void run() {
    const int64_t queries = problem_.queries.count, points = problem_.reference.count;
    const int64_t parts = pieces(points, part_);
    std::vector<std::optional<State>> states(threads_);
    std::mutex guard;
    std::vector<char> finite(queries);
    Refiner::open(problem_, 0, queries);
    parallel_tasks(pieces(queries, batch_) * parts, threads_, [&](int64_t task, int worker) {
      if (!states[worker]) states[worker].emplace(*this, parts > 1 ? &guard : nullptr);
      State& state = *states[worker];
      const int64_t query = task / parts * batch_, rows = std::min(batch_, queries - query);
      const int64_t begin = task % parts * part_;
      search_part(state, query, rows, begin, std::min(points, begin + part_));
      for (int64_t i = 0; i < rows && begin == 0; ++i) {
        finite[query + i] = !std::isnan(state.queries.squared_norms()[i]);
        if (parts == 1) Refiner::close(problem_, query + i, finite[query + i]);
      }
    });
    for (int64_t i = 0; i < queries && parts > 1; ++i) Refiner::close(problem_, i, finite[i]);
  }

 private:
  struct State : Worker {
    State(const ReferenceSweep& sweep, std::mutex* guard)
        : Worker(sweep.problem_, sweep.seeded_, sweep.block_, guard),
          queries(sweep.batch_, sweep.problem_.queries.width),
          points(std::max(sweep.seeded_, sweep.block_), sweep.problem_.queries.width),
          lists(sweep.problem_, sweep.frame_, Panels::error(sweep.problem_.queries.width),
                sweep.batch_) {}

    Panels queries, points;
    Shortlists lists;
  };

  void search_part(State& state, int64_t query, int64_t rows, int64_t begin, int64_t end) {
    state.queries.pack(problem_.queries, frame_, query, query + rows, 0);
    const auto each_strip = [&](int64_t first, int64_t last, auto body) {
      state.points.pack(problem_.reference, frame_, first, last, 0);
      for (int64_t row = 0; row < rows; row += kTileRows) {
        state.strip.score(state.queries, row, state.points, 0, last - first);
        body(row, std::min<int64_t>(kTileRows, rows - row));
      }
      problem_.job.advance(rows * (last - first));
    };
    const int64_t rest = std::min(end, begin + seeded_), blocks = pieces(end - rest, block_);
    each_strip(begin, rest, [&](int64_t row, int64_t count) {
      seed(problem_, state, state.lists, row, query + row, count,
           state.queries.squared_norms() + row, begin);
    });
    const float* limits = state.lists.limits();
    for (int64_t turn = 0, stride = scattering_stride(blocks); turn < blocks; ++turn) {
      const int64_t first = rest + turn * stride % blocks * block_;
      each_strip(first, std::min(end, first + block_), [&](int64_t row, int64_t count) {
        state.strip.scan(
            count,
            [=](int64_t i) { return [own = broadcast(limits[row + i])](int64_t) { return own; }; },
            [&](int64_t i, int64_t j, float score) {
              state.lists.offer(row + i, score, static_cast<int32_t>(first + j), state.refiner);
            });
      });
    }
    for (int64_t i = 0; i < rows; ++i) state.lists.finish(i, state.refiner);
  }

  const Problem& problem_;
  const int threads_;
  const Frame frame_;
  int64_t batch_, part_, block_, seeded_;
};

}  // namespace

void search_self(const Problem& problem, int workers) { SelfSweep(problem, workers).run(); }

void search_reference(const Problem& problem, int workers) {
  ReferenceSweep(problem, workers).run();
}

}  // namespace nk::neighbours
