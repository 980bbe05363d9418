#include "cpu/neighbours/search.h"

#include "cpu/neighbours/codes.h"
#include "cpu/neighbours/duplicates.h"
#include "cpu/neighbours/sets.h"
#include "cpu/neighbours/sweep.h"

namespace nk::neighbours {
namespace {

// Every method gives the same results. The thresholds are where their times cross on Gaussian data.
constexpr int64_t kMostMeasured = 24;

// A tree's cost for one query doubles with each feature.
bool suits_tree(const Points& points, Metric metric, int64_t k) {
  return metric != Metric::kInnerProduct && points.width >= 1 &&
         points.width <= kMostTreeFeatures && points.count >= (32 * (k + 12)) << points.width;
}

bool suits_scan(const Problem& problem) {
  const int64_t most = problem.metric == Metric::kInnerProduct ? 40
                       : problem.metric == Metric::kCosine     ? 32
                                                               : 20;
  return problem.queries.count <= (problem.queries.width < 32 ? most / 3 : most);
}

void solve_distinct(const Problem& problem, int workers) {
  const int64_t queries = problem.queries.count, points = problem.reference.count;
  const int64_t width = problem.queries.width, k = problem.k;
  if (points <= kMostMeasured) return search_directly(problem, workers);
  if (suits_scan(problem)) return scan(problem, workers);
  if (problem.metric == Metric::kInnerProduct)
    return Codes(problem.reference, problem.metric, problem.basis, workers)
        .search(problem, nullptr, workers);
  if (problem.basis && sweep_projected(problem, workers)) return;
  // Building a tree costs as much as sweeping some thousands of queries.
  if (suits_tree(problem.reference, problem.metric, k) && (problem.self || queries >= 3000))
    return search_tree(
        problem, *build_tree(problem.reference, problem.metric, problem.job, workers), workers);
  // Scoring each pair once halves the arithmetic, but makes selection dearer.
  if (problem.self && points >= 32 * workers && points * pair_cost(width) > 12000 * (k + 4))
    return sweep_self(problem, workers);
  sweep_reference(problem, workers);
}

void solve(const Problem& problem, int workers) {
  const bool may_gain =
      problem.queries.count > 2 && problem.reference.count > 2 * problem.k + kMostMeasured;
  if (may_gain && copies_per_row(problem.reference) > problem.k + 8)
    return search_without_copies(problem, workers, solve_distinct);
  solve_distinct(problem, workers);
}

// Roughly in processor cycles.
double work_of(double queries, double points, double width, double k) {
  return (std::min(queries + 30, 4 * queries + 6) * points / 64 + queries * k / 4) * (width + 32);
}

// The search of all the queries of a tensor, which `set` narrows.
Problem whole(const Points& queries, const Points& points, bool self, Metric metric,
              const View& distances, const View& indices, const std::optional<View>& estimates) {
  return {queries,
          points,
          metric,
          self,
          indices.shape.back(),
          distances.data,
          indices.as<int64_t>(),
          estimates ? estimates->data : nullptr,
          nullptr,
          nullptr};
}

// One of the sets of `all`, whose results start at row `first`.
Problem one_set(const Problem& all, const Points& queries, const Points& points, int64_t first) {
  Problem set = all;
  set.queries = queries, set.reference = points;
  set.distances = static_cast<char*>(all.distances) + first * all.k * all.result_bytes();
  set.indices += first * all.k;
  if (all.estimates) set.estimates = static_cast<char*>(all.estimates) + first * all.result_bytes();
  return set;
}

constexpr double kBriefWork = 1e6;  // a search so short that it need not look at the clock

}  // namespace

void search(const View& x, const std::optional<View>& reference, Metric metric,
            const std::optional<View>& basis, const View& distances, const View& indices,
            const std::optional<View>& estimates, Report report) {
  const View& y = reference ? *reference : x;
  Problem all = whole(Points(x), Points(y), !reference, metric, distances, indices, estimates);
  std::optional<Basis> directions;
  if (basis) all.basis = &directions.emplace(*basis);
  const int64_t sets = x.shape.size() > 2 ? x.shape[0] : 1;
  const int64_t queries = all.queries.count, points = all.reference.count;
  Job job(1.0 * sets * queries * points, std::move(report));
  const double work = work_of(queries, points, all.queries.width, all.k);
  if (work >= kBriefWork) all.job = &job;
  for_each_set(sets, work, [&](int64_t begin, int64_t end, int workers) {
    for (int64_t set = begin; set < end; ++set)
      solve(one_set(all, Points(x, set), Points(y, set), set * queries), workers);
    if (!all.job) job.advance((end - begin) * queries * points);
  });
}

void search_ragged(const View& x, const std::optional<View>& reference, Metric metric,
                   const View& ranges, const View& distances, const View& indices, Report report) {
  struct Range {
    int64_t begin, end, first_point, end_point;
  };
  const Range* sets = ranges.as<Range>();
  const int64_t count = ranges.shape[0];
  const Problem all = whole(Points(x), Points(reference ? *reference : x), !reference, metric,
                            distances, indices, std::nullopt);
  const auto pairs = [&](int64_t i) {
    return (sets[i].end - sets[i].begin) * (sets[i].end_point - sets[i].first_point);
  };
  const auto work = [&](int64_t i) {
    return work_of(sets[i].end - sets[i].begin, sets[i].end_point - sets[i].first_point,
                   all.queries.width, all.k);
  };
  double all_pairs = 1, all_work = 0;
  for (int64_t i = 0; i < count; ++i) all_pairs += pairs(i), all_work += work(i);
  Job job(all_pairs, std::move(report));

  const auto run = [&](int64_t i, int workers) {
    const auto [begin, end, first_point, end_point] = sets[i];
    Problem set = one_set(all, all.queries.rows(begin, end),
                          all.reference.rows(first_point, end_point), begin);
    if (work(i) >= kBriefWork) set.job = &job;
    solve(set, workers);
    for (int64_t j = 0; j < (end - begin) * all.k; ++j)
      set.indices[j] += set.indices[j] < 0 ? 0 : first_point;
    if (!set.job) job.advance(pairs(i));
  };
  // A set that would leave the other threads waiting shares them all.
  const int workers = useful_workers(all_work);
  const auto is_large = [&](int64_t i) {
    return work(i) > std::min(kLargeSet, all_work / (2 * workers));
  };
  parallel_tasks(count, workers, [&](int64_t i, int) {
    if (!is_large(i)) run(i, 1);
  });
  for (int64_t i = 0; i < count; ++i)
    if (is_large(i)) run(i, useful_workers(work(i)));
}

Index::Index(const View& reference, Metric metric, const std::optional<View>& basis)
    : points_(reference), metric_(metric) {
  constexpr int64_t kUsualK = 10;
  const int workers = useful_workers(2.0 * points_.count * (points_.width + 32));
  if (basis) basis_ = std::make_shared<Basis>(*basis);
  codes_ = std::make_shared<Codes>(points_, metric, basis_.get(), workers);
  if (copies_per_row(points_) > 4 * kUsualK) {
    for (const Copy& copy : find_copies(points_, workers)) earlier_copies_.push_back(copy.earlier);
  } else if (suits_tree(points_, metric, kUsualK)) {
    tree_ = build_tree(points_, metric, nullptr, workers);
  }
}

void Index::search(const View& x, const std::optional<View>& excluded, const View& distances,
                   const View& indices, Report report) const {
  Problem problem = whole(Points(x), points_, false, metric_, distances, indices, std::nullopt);
  problem.basis = basis_.get();
  const int64_t queries = problem.queries.count, k = problem.k;
  if (!queries) return;
  Job job(1.0 * queries * points_.count, std::move(report));
  const double work = work_of(queries, points_.count, points_.width, k);
  if (work >= kBriefWork) problem.job = &job;
  const int workers = useful_workers(work / 2);
  if (excluded) return codes_->search(problem, excluded->as<bool>(), workers);
  if (tree_ && suits_tree(points_, metric_, k))
    return search_tree(problem, *tree_, std::min(workers, useful_workers(200.0 * queries * k)));
  // Many queries repay packing as int16, whose scores leave fewer pairs to measure.
  if (queries >= (basis_ ? 1024 : 256) && metric_ != Metric::kInnerProduct)
    return solve(problem, workers);
  const Buffer<bool> surplus(earlier_copies_.size());
  for (size_t i = 0; i < earlier_copies_.size(); ++i) surplus[i] = earlier_copies_[i] >= k;
  codes_->search(problem, earlier_copies_.empty() ? nullptr : +surplus, workers);
}

}  // namespace nk::neighbours
