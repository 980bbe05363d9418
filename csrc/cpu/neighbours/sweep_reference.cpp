// A search that scores every query against every point. The reference is packed a block at a time,
// never whole. A task is a batch of queries and a part of the reference; there is one part unless
// queries are few.
#include "cpu/neighbours/search.h"
#include "cpu/neighbours/sweep.h"
#include "cpu/threads.h"

namespace nk::neighbours {
namespace {

struct Plan {
  Plan(const Problem& problem, int workers) {
    // Every batch packs the reference again, which costs as much as scoring about 40 queries.
    constexpr int64_t kMostInBatch = 1024;
    const int64_t queries = problem.queries.count, points = problem.reference.count;
    const int64_t width = problem.queries.width, batches = ceil_div(queries, kMostInBatch);
    const bool split =
        queries < 256 * workers && points > workers * (queries * (problem.k + 10) / 2 + 256);
    batch = round_up(ceil_div(queries, split ? batches : round_up(batches, workers)), kTileRows);
    part = ceil_div(points, split ? workers : 1);
    parts = ceil_div(points, part);
    block = std::min(block_size(width), part);
    const int64_t fitting = std::max(32 * problem.k, (512 << 10) / (2 * width + 40));
    seeded = std::min({round_up(fitting, 64), ScoreTile::kMostColumns, part});
    shared = problem.self && seeded == points;
  }

  int64_t batch, part, parts, block, seeded;
  bool shared;  // the first block holds all the points, and so the queries too
};

class Worker {
 public:
  Worker(const Problem& problem, const Plan& plan, const Quantiser& quantiser, std::mutex* guard)
      : problem_(problem),
        plan_(plan),
        quantiser_(quantiser),
        sweeper_(problem, plan.seeded, plan.block, guard),
        queries_(plan.shared ? 0 : plan.batch, problem.queries.width),
        points_(std::max(plan.seeded, plan.block), problem.queries.width),
        lists_(problem, quantiser, Panels::error(quantiser, problem.queries.width),
               plan.seeded == plan.part ? std::min(kTurn, plan.batch) : plan.batch) {}

  // Searches points [begin, end) for `rows` queries from `query` on.
  void search(int64_t query, int64_t rows, int64_t begin, int64_t end) {
    first_query_ = plan_.shared ? query : 0;
    if (!plan_.shared) queries_.pack(problem_.queries, quantiser_, query, query + rows, 0);
    const int64_t rest = std::min(end, begin + plan_.seeded);
    const int64_t blocks = ceil_div(end - rest, plan_.block), stride = scattering_stride(blocks);
    each_tile(rows, begin, rest, [&](int64_t row, int64_t count) {
      // With no more points to come, a few slots serve all the queries in turn.
      const int64_t slot = blocks ? row : row % kTurn;
      sweeper_.seed(lists_, slot, query + row, count, squared_norms() + row, begin);
      if (!blocks && (slot + count == kTurn || row + count == rows))
        lists_.finish(0, slot + count, sweeper_.refiner);
    });
    for (int64_t turn = 0; turn < blocks; ++turn) {
      const int64_t first = rest + turn * stride % blocks * plan_.block;
      each_tile(rows, first, std::min(end, first + plan_.block),
                [&](int64_t row, int64_t count) { offer(query, row, count, first); });
    }
    if (blocks) lists_.finish(0, rows, sweeper_.refiner);
  }

 private:
  static constexpr int64_t kTurn = Refiner::kMostTogether;

  const Panels& queries() const { return plan_.shared ? points_ : queries_; }
  const float* squared_norms() const { return queries().squared_norms() + first_query_; }

  template <class Body>
  void each_tile(int64_t rows, int64_t first, int64_t last, Body body) {
    points_.pack(problem_.reference, quantiser_, first, last, 0);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      sweeper_.tile.score(queries(), first_query_ + row, points_, 0, last - first);
      body(row, std::min<int64_t>(kTileRows, rows - row));
    }
    problem_.advance(rows * (last - first));
  }

  void offer(int64_t query, int64_t row, int64_t count, int64_t first) {
    sweeper_.exclude_own(query + row, count, first);
    const ScoreTile& tile = sweeper_.tile;
    for (int64_t i = 0; i < count; ++i)
      lists_.sift(row + i, tile.row(i), tile.columns(), first, nullptr, sweeper_.refiner);
  }

  const Problem& problem_;
  const Plan plan_;
  const Quantiser& quantiser_;
  Sweeper sweeper_;
  Panels queries_, points_;
  Shortlists lists_;
  int64_t first_query_ = 0;  // its slot in queries()
};

}  // namespace

void sweep_reference(const Problem& problem, int workers) {
  const Plan plan(problem, workers);
  const Quantiser quantiser(problem);
  const int64_t queries = problem.queries.count;
  const bool whole = plan.parts == 1;
  std::mutex guard;
  if (!whole) Refiner::open(problem, 0, queries);
  parallel_tasks(ceil_div(queries, plan.batch) * plan.parts, workers, [&](int64_t task, int) {
    Worker worker(problem, plan, quantiser, whole ? nullptr : &guard);
    const int64_t query = task / plan.parts * plan.batch, begin = task % plan.parts * plan.part;
    const int64_t rows = std::min(plan.batch, queries - query);
    if (whole) Refiner::open(problem, query, query + rows);
    worker.search(query, rows, begin, std::min(problem.reference.count, begin + plan.part));
    for (int64_t i = 0; i < rows && whole; ++i) Refiner::close(problem, query + i);
  });
  for (int64_t i = 0; i < queries && !whole; ++i) Refiner::close(problem, i);
}

}  // namespace nk::neighbours
