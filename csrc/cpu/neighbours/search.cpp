#include "cpu/neighbours/search.h"

#include "cpu/neighbours/sets.h"

namespace nk::neighbours {
namespace {

// All four give the same results. The thresholds are where their times cross on Gaussian data.
void solve(const Problem& problem, int workers) {
  const int64_t queries = problem.queries.count, points = problem.reference.count;
  const int64_t width = problem.queries.width, k = problem.k;
  if (points <= 24 || (queries == 1 && width >= 32)) return search_directly(problem, workers);
  // A tree's cost for one query doubles with each feature, and building it costs as much as
  // sweeping some thousands of queries.
  if (width >= 1 && width <= kMostTreeFeatures && points >= (32 * (k + 12)) << width &&
      (problem.self || queries >= 3000))
    return search_tree(problem, workers);
  // Scoring each pair once halves the arithmetic, but makes selection dearer.
  if (problem.self && points >= 32 * workers && points * (width + 8) > 12000 * (k + 4))
    return sweep_self(problem, workers);
  sweep_reference(problem, workers);
}

}  // namespace

void search(const View& x, const std::optional<View>& reference, const View& distances,
            const View& indices, const std::optional<View>& estimates,
            std::function<void(double)> report) {
  const View& y = reference ? *reference : x;
  const int64_t sets = x.shape[0], queries = x.shape[1], points = y.shape[1], width = x.shape[2];
  const int64_t k = indices.shape[2], real = x.dtype == DType::kFloat64 ? 8 : 4;
  Job job(1.0 * sets * queries * points, std::move(report));
  const double work = ((queries + 30.0) * points / 64 + queries * k / 4.0) * (width + 32);
  const bool brief = work < 1e6;
  for_each_set(sets, work, [&](int64_t begin, int64_t end, int workers) {
    for (int64_t set = begin; set < end; ++set) {
      const int64_t first = set * queries;
      solve({Points(x, set), Points(y, set), !reference, k, distances.as<char>() + first * k * real,
             indices.as<int64_t>() + first * k,
             estimates ? estimates->as<char>() + first * real : nullptr, brief ? nullptr : &job},
            workers);
    }
    if (brief) job.advance((end - begin) * queries * points);
  });
}

}  // namespace nk::neighbours
