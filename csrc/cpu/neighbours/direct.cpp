// A search that measures every pair, for when packing the points would cost more than that.
#include "cpu/neighbours/refiner.h"
#include "cpu/neighbours/search.h"
#include "cpu/threads.h"

namespace nk::neighbours {

void search_directly(const Problem& problem, int workers) {
  const int64_t queries = problem.queries.count, points = problem.reference.count;
  // Each block that adds a neighbour costs a sort, so blocks grow as the chance of that falls.
  const int64_t least = std::min(points, 2 * problem.k + 32);
  const int64_t most = std::min(points, std::max<int64_t>(16 * problem.k, 1024));
  const int64_t part = points > 2 * least * workers ? ceil_div(points, workers) : points;
  const int64_t parts = ceil_div(points, part),
                batch = parts > 1 ? queries : ceil_div(queries, workers);
  std::mutex guard;
  const auto close = [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query)
      Refiner::close(problem, query, is_finite(problem.queries, query));
  };

  if (parts > 1) Refiner::open(problem, 0, queries);
  parallel_tasks(parts * ceil_div(queries, batch), workers, [&](int64_t task, int) {
    Refiner refiner(problem, most, parts > 1 ? &guard : nullptr);
    const Buffer<int32_t> ids(most);
    const int64_t begin = task / parts * batch, end = std::min(queries, begin + batch);
    const int64_t start = task % parts * part, stop = std::min(points, start + part);
    if (parts == 1) Refiner::open(problem, begin, end);
    for (int64_t first = start, last; first < stop; first = last) {
      last = std::min(stop, first + std::clamp(first - start, least, most));
      for (int64_t query = begin; query < end; ++query) {
        int64_t count = 0;
        for (int64_t id = first; id < last; ++id) {
          ids[count] = static_cast<int32_t>(id);
          count += !(problem.self && id == query);
        }
        refiner.merge({query, ids, count});
      }
      problem.advance((end - begin) * (last - first));
    }
    if (parts == 1) close(begin, end);
  });
  if (parts > 1) close(0, queries);
}

}  // namespace nk::neighbours
