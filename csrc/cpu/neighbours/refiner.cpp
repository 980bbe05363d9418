#include "cpu/neighbours/refiner.h"

#include <algorithm>
#include <cmath>

#include "cpu/neighbours/hill.h"
#include "cpu/neighbours/order.h"

namespace nk::neighbours {
namespace {

// Features are summed in runs of this length, each in one fixed order, so a distance depends on
// nothing but its two rows.
constexpr int64_t kRun = 1024;
constexpr int64_t kFeaturesPerCheck = 1 << 22;

// For float64 rows whose squared distance is out of range.
double rescaled_distance(const double* x, const double* y, int64_t width) {
  Doubles spans{};
  for (int64_t i = 0; i < width; i += kLanes<double>) {
    const Doubles offset = load_some(x + i, width - i) - load_some(y + i, width - i);
    spans = greater(spans, greater(offset, -offset));
  }
  const double largest = greatest_lane(spans);
  if (largest == 0) return 0;
  const double scale = largest > 1 ? 0x1p-600 : 0x1p600;
  double sum = 0;
  for (int64_t i = 0; i < width; ++i) sum += (x[i] - y[i]) * scale * ((x[i] - y[i]) * scale);
  return std::sqrt(sum) / scale;
}

// Adds the squared distances between x and features [begin, begin + width) of kCount rows at once,
// which hides latency, and fetches those of the `next` rows meanwhile.
template <int kCount, class T>
NK_INLINE void add_rows(const double* x, const Points& points, int64_t begin, int64_t width,
                        const int32_t* ids, const int32_t* next, double* squares) {
  const T *rows[kCount], *ahead[kCount];
  for (int j = 0; j < kCount; ++j)
    rows[j] = points.row<T>(ids[j]) + begin, ahead[j] = points.row<T>(next[j]) + begin;
  Wide sums[kCount] = {};
  const auto add = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
    const Wide own = load_wide(x + i);
#pragma GCC unroll 4
    for (int j = 0; j < kCount; ++j) {
      __builtin_prefetch(ahead[j] + i);
      const Wide other = load_wide(rows[j] + i, left);
      const Doubles low = own.low - other.low, high = own.high - other.high;
      sums[j].low += low * low, sums[j].high += high * high;
    }
  };
  const int64_t whole = width - width % kWidth;
  for (int64_t i = 0; i < whole; i += kWidth) add(i, kWidth);
  if (whole < width) add(whole, width - whole);
#pragma GCC unroll 4
  for (int j = 0; j < kCount; ++j)
    squares[j] = sum_lanes(sums[j].low + sums[j].high) + (begin ? squares[j] : 0);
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

bool is_finite(const Points& points, int64_t index) {
  return with_float_type(points.dtype, [&](auto element) {
    using T = decltype(element);
    Vec<Acc<T>> zeros{};
    for (int64_t i = 0; i < points.width; i += kLanes<Acc<T>>)
      zeros += 0 * load_some(points.row<T>(index) + i, points.width - i);
    return sum_lanes(zeros) == 0;
  });
}

Refiner::Refiner(const Problem& problem, int64_t most_candidates, std::mutex* guard)
    : problem_(problem),
      guard_(guard),
      most_candidates_(most_candidates),
      room_(most_candidates + problem.k + 2 * kWidth),
      together_(problem.queries.width > kRun ? std::min(kMostTogether, problem.queries.count) : 1),
      squares_(together_ * most_candidates),
      distances_(room_ * sizeof(double)),
      ids_(room_),
      order_(3 * room_) {}

void Refiner::open(const Problem& problem, int64_t begin, int64_t end) {
  for (int64_t query = begin; query < end; ++query) problem.indices[query * problem.k] = -1;
}

template <class T>
void Refiner::add_squares(const Candidates& candidates, int64_t begin, int64_t end,
                          double* squares) {
  const auto [query, ids, count] = candidates;
  const Points points = problem_.reference;
  const int64_t width = end - begin;
  alignas(64) double x[kRun];
  for (int64_t i = 0; i < width; i += kWidth) {
    const Wide v = load_wide(problem_.queries.row<T>(query) + begin + i, width - i);
    store(x + i, v.low), store(x + i + kLanes<double>, v.high);
  }
  int64_t i = 0;
  for (; i + 4 <= count; i += 4)
    add_rows<4, T>(x, points, begin, width, ids + i, ids + std::min(i + 4, count - 4), squares + i);
  for (; i < count; ++i) add_rows<1, T>(x, points, begin, width, ids + i, ids + i, squares + i);
  if ((unchecked_work_ += count * (width + 64)) > kFeaturesPerCheck) {
    unchecked_work_ = 0;
    problem_.check();
  }
}

// Drops the pairs that have a non-finite row, and returns how many are left.
template <class T>
int64_t Refiner::take_roots(const Candidates& candidates, const double* squares) {
  constexpr double kLeast = std::is_same_v<T, double> ? 1e-280 : 0, kMost = 1e300;
  const auto [query, ids, count] = candidates;
  const Points &queries = problem_.queries, &points = problem_.reference;
  Acc<T>* distances = this->distances<Acc<T>>();
  int64_t unusual = 0;
  for (int64_t i = 0; i < count; ++i) {
    distances[i] = static_cast<Acc<T>>(std::sqrt(squares[i]));
    unusual += !((squares[i] >= kLeast) & (squares[i] < kMost));
  }
  if (!unusual) return count;
  if (!is_finite(queries, query)) return 0;
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (!(squares[i] < kMost) && !is_finite(points, ids[i])) continue;
    if constexpr (std::is_same_v<T, double>)
      if (!(squares[i] >= kLeast && squares[i] < kMost))
        distances[i] =
            rescaled_distance(queries.row<T>(query), points.row<T>(ids[i]), points.width);
    distances[kept] = distances[i], ids[kept++] = ids[i];
  }
  return kept;
}

template <class Real>
double Refiner::keep_best(const Candidates& candidates) {
  const auto lock = guard_ ? std::unique_lock(*guard_) : std::unique_lock<std::mutex>();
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
template <class T>
double Refiner::merge_as(Candidates* batch, int64_t size) {
  // Among many duplicates only a lower index can win, and that needs no measuring.
  for (Candidates* c = batch; c != batch + size && !guard_; ++c)
    if (const Best<Acc<T>> best(problem_, c->query); best.is_full() && !best.distances[best.k - 1])
      c->count = std::remove_if(c->ids, c->ids + c->count,
                                [&](int32_t id) { return id > best.ids[best.k - 1]; }) -
                 c->ids;
  const int64_t width = problem_.queries.width;
  for (int64_t begin = 0; !begin || begin < width; begin += kRun)
    for (int64_t i = 0; i < size; ++i)
      add_squares<T>(batch[i], begin, std::min(width, begin + kRun),
                     squares_ + i * most_candidates_);
  double kth = kInfinity;
  for (int64_t i = 0; i < size; ++i) {
    batch[i].count = take_roots<T>(batch[i], squares_ + i * most_candidates_);
    kth = keep_best<Acc<T>>(batch[i]);
  }
  return kth;
}

double Refiner::merge(Candidates candidates) {
  return with_float_type(problem_.queries.dtype,
                         [&](auto element) { return merge_as<decltype(element)>(&candidates, 1); });
}

void Refiner::merge(Candidates* batch, int64_t size) {
  with_float_type(problem_.queries.dtype, [&](auto element) {
    for (int64_t i = 0; i < size; i += together_)
      merge_as<decltype(element)>(batch + i, std::min(together_, size - i));
  });
}

void Refiner::close(const Problem& problem, int64_t query, bool finite) {
  with_float_type(problem.queries.dtype, [&](auto element) {
    using Real = Acc<decltype(element)>;
    const Best<Real> best(problem, query);
    if (best.ids[0] < 0) {
      std::fill_n(best.distances, best.k, finite ? kInfinity : kNaN);
      std::fill_n(best.ids, best.k, -1);
    }
    if (problem.estimates)
      static_cast<Real*>(problem.estimates)[query] = hill(best.distances, best.k);
  });
}

}  // namespace nk::neighbours
