#include "cpu/neighbours/refiner.h"

#include <algorithm>
#include <cmath>

#include "cpu/neighbours/hill.h"
#include "cpu/neighbours/order.h"
#include "cpu/neighbours/rows.h"

namespace nk::neighbours {
namespace {

constexpr int64_t kFeaturesPerCheck = 1 << 22;

template <class Body>
decltype(auto) with_result_type(const Problem& problem, Body&& body) {
  return problem.queries.dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

// A query's results so far. The first index is negative until there are any.
template <class Real>
struct Best {
  Best(const Problem& problem, int64_t query)
      : k(problem.k),
        distances(static_cast<Real*>(problem.distances) + query * k),
        ids(problem.indices + query * k) {}

  bool is_full() const { return ids[0] >= 0 && ids[k - 1] >= 0; }

  int64_t k;
  Real* distances;
  int64_t* ids;
};

}  // namespace

Refiner::Refiner(const Problem& problem, int64_t most_candidates, std::mutex* guard)
    : problem_(problem),
      guard_(guard),
      most_candidates_(most_candidates),
      room_(most_candidates + problem.k + 2 * kWidth),
      together_(problem.queries.width > kRun ? std::min(kMostTogether, problem.queries.count) : 1),
      sums_(2 * together_ * most_candidates),
      distances_(room_ * sizeof(double)),
      ids_(room_),
      order_(3 * room_) {}

void Refiner::open(const Problem& problem, int64_t begin, int64_t end) {
  for (int64_t query = begin; query < end; ++query) problem.indices[query * problem.k] = -1;
}

// Among many duplicates only a lower index can win, and that needs no measuring.
template <class Real>
void Refiner::drop_sure_ties(Candidates& candidates) {
  const Best<Real> best(problem_, candidates.query);
  auto held = lock();
  if (!best.is_full()) return;
  const int64_t last = best.ids[best.k - 1];
  const bool unbeatable = problem_.metric != Metric::kInnerProduct && !best.distances[best.k - 1];
  held = {};
  if (!unbeatable && candidates.count < best.k + 16) return;
  const Points& points = problem_.reference;
  const auto loses = [&](int32_t id) {
    return id > last && (unbeatable || same_bytes(points, id, points, last));
  };
  candidates.count =
      std::remove_if(candidates.ids, candidates.ids + candidates.count, loses) - candidates.ids;
}

template <class Real>
double Refiner::keep_best(const Candidates& candidates) {
  const auto held = lock();
  const Best<Real> best(problem_, candidates.query);
  const int64_t k = best.k;
  Real* distances = this->distances<Real>();
  int32_t* ids = ids_;
  int64_t size = 0;
  if (best.is_full()) {
    const Real kth = best.distances[k - 1];
    for (int64_t i = 0; i < candidates.count; ++i) {
      const Real distance = distances[size] = distances[i];
      const int32_t id = ids[size] = candidates.ids[i];
      size += (distance < kth) | ((distance == kth) & (id < best.ids[k - 1]));
    }
  } else {
    std::copy_n(candidates.ids, size = candidates.count, ids);
  }
  if (size) {
    for (int64_t i = 0; i < k && best.ids[i] >= 0; ++i, ++size)
      distances[size] = best.distances[i], ids[size] = static_cast<int32_t>(best.ids[i]);
    uint32_t* order = order_;
    order_candidates(distances, ids, size, order + room_, order);
    for (int64_t i = 0, kept = std::min(size, k); i < kept; ++i)
      best.distances[i] = distances[order[i]], best.ids[i] = ids[order[i]];
    for (int64_t i = size; i < k; ++i) best.distances[i] = kInfinity, best.ids[i] = -1;
  }
  return best.is_full() ? best.distances[k - 1] : kInfinity;
}

// Returns the last query's k-th distance.
template <class Real>
double Refiner::merge_as(Candidates* batch, int64_t size) {
  const int64_t width = problem_.queries.width;
  Sums sums[kMostTogether];
  for (int64_t i = 0; i < size; ++i) {
    drop_sure_ties<Real>(batch[i]);
    sums[i] = {sums_ + 2 * i * most_candidates_, sums_ + (2 * i + 1) * most_candidates_, 0};
  }
  for (int64_t begin = 0; !begin || begin < width; begin += kRun) {
    for (int64_t i = 0; i < size; ++i) {
      add_run(problem_, batch[i].query, batch[i].ids, batch[i].count, begin, sums[i]);
      unchecked_work_ += batch[i].count * (std::min(kRun, width) + 64);
    }
    if (unchecked_work_ > kFeaturesPerCheck) unchecked_work_ = 0, problem_.check();
  }
  double kth = kInfinity;
  for (int64_t i = 0; i < size; ++i) {
    auto& [query, ids, count] = batch[i];
    count = finish_sums(problem_, query, ids, count, sums[i], distances<Real>());
    kth = keep_best<Real>(batch[i]);
  }
  return kth;
}

double Refiner::merge(Candidates candidates) {
  return with_result_type(problem_,
                          [&](auto real) { return merge_as<decltype(real)>(&candidates, 1); });
}

void Refiner::merge(Candidates* batch, int64_t size) {
  with_result_type(problem_, [&](auto real) {
    for (int64_t i = 0; i < size; i += together_)
      merge_as<decltype(real)>(batch + i, std::min(together_, size - i));
  });
}

void Refiner::close(const Problem& problem, int64_t query) {
  with_result_type(problem, [&](auto real) {
    using Real = decltype(real);
    const Best<Real> best(problem, query);
    if (best.ids[0] < 0) {
      const bool usable = is_usable(problem.queries, query, problem.metric);
      std::fill_n(best.distances, best.k, usable ? kInfinity : kNaN);
      std::fill_n(best.ids, best.k, -1);
    }
    if (problem.metric == Metric::kInnerProduct)
      for (int64_t i = 0; i < best.k; ++i) best.distances[i] = 0 - best.distances[i];
    if (problem.estimates)
      static_cast<Real*>(problem.estimates)[query] = hill(best.distances, best.k);
  });
}

}  // namespace nk::neighbours
