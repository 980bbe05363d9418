// A search that measures every pair, for so few points that no filter would pay.
#include "cpu/neighbours/refiner.h"
#include "cpu/neighbours/search.h"
#include "cpu/threads.h"

namespace nk::neighbours {

void search_directly(const Problem& problem, int workers) {
  const int64_t queries = problem.queries.count, points = problem.reference.count;
  const int64_t batch = std::min<int64_t>(ceil_div(queries, workers), 4096);
  parallel_tasks(ceil_div(queries, batch), workers, [&](int64_t task, int) {
    Refiner refiner(problem, points);
    const Buffer<int32_t> ids(points);
    const int64_t begin = task * batch, end = std::min(queries, begin + batch);
    Refiner::open(problem, begin, end);
    for (int64_t query = begin; query < end; ++query) {
      int64_t count = 0;
      for (int32_t id = 0; id < points; ++id) {
        ids[count] = id;
        count += !(problem.self && id == query);
      }
      refiner.merge({query, ids, count});
      Refiner::close(problem, query);
    }
    problem.advance((end - begin) * points);
  });
}

}  // namespace nk::neighbours
