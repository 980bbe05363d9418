#include "cpu/neighbours/search.h"

#include "cpu/neighbours/sets.h"

namespace nk::neighbours {
namespace {

// A tree's cost for one query doubles with each feature, and building it costs as much as sweeping
// some hundreds of queries.
bool suits_tree(const Problem& problem) {
  const int64_t width = problem.queries.width;
  return width >= 1 && width <= kMostTreeFeatures && problem.queries.count >= 1024 &&
         problem.reference.count >= (32 * (problem.k + 12)) << width;
}

// Scoring each pair once halves the arithmetic, but makes selection dearer.
bool suits_symmetry(const Problem& problem, int workers) {
  const int64_t count = problem.queries.count;
  return problem.self && count >= 128 * workers &&
         count * (problem.queries.width + 8) > 12000 * (problem.k + 4);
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
  for_each_set(sets, work, [&](int64_t set, int workers) {
    const int64_t first = set * queries;
    const Problem problem{Points(x, set),
                          Points(y, set),
                          !reference,
                          k,
                          distances.as<char>() + first * k * real,
                          indices.as<int64_t>() + first * k,
                          estimates ? estimates->as<char>() + first * real : nullptr,
                          job};
    (suits_tree(problem)                ? search_tree
     : suits_symmetry(problem, workers) ? sweep_self
                                        : sweep_reference)(problem, workers);
  });
}

}  // namespace nk::neighbours
