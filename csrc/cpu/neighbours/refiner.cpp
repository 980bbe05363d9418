#include "cpu/neighbours/refiner.h"

#include <algorithm>
#include <cmath>

#include "cpu/neighbours/hill.h"
#include "cpu/neighbours/order.h"

namespace nk::neighbours {
namespace {

constexpr int64_t kWorkPerCheck = 1 << 22;  // features

// For float64 rows whose squared distance is out of range.
double rescaled_distance(const double* x, const double* y, int64_t width) {
  Doubles spans{};
  for (int64_t i = 0; i < width; i += kLanes<double>) {
    const Doubles offset = load(x + i) - load_some(y + i, width - i);
    spans = greater(spans, greater(offset, -offset));
  }
  const double largest = greatest_lane(spans);
  if (largest == 0) return 0;
  const double scale = largest > 1 ? 0x1p-600 : 0x1p600;
  double sum = 0;
  for (int64_t i = 0; i < width; ++i) sum += (x[i] - y[i]) * scale * ((x[i] - y[i]) * scale);
  return std::sqrt(sum) / scale;
}

// Squared distances from x to kCount rows at once, which hides latency, while it fetches the `next`
// ones. Each sum is formed in one fixed order, so it does not depend on the other candidates.
template <int kCount, class T>
NK_INLINE void sum_squares(const double* x, const Points& points, const int32_t* ids,
                           const int32_t* next, double* squares) {
  const T *rows[kCount], *ahead[kCount];
  for (int j = 0; j < kCount; ++j)
    rows[j] = points.row<T>(ids[j]), ahead[j] = points.row<T>(next[j]);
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
  const int64_t whole = points.width - points.width % kWidth;
  for (int64_t i = 0; i < whole; i += kWidth) add(i, kWidth);
  if (whole < points.width) add(whole, points.width - whole);
#pragma GCC unroll 4
  for (int j = 0; j < kCount; ++j) squares[j] = sum_lanes(sums[j].low + sums[j].high);
}

}  // namespace

Refiner::Refiner(const Problem& problem, int64_t most_candidates, std::mutex* guard)
    : problem_(problem),
      guard_(guard),
      room_(most_candidates + problem.k + 2 * kWidth),
      query_(padded(problem.queries.width, kWidth)),
      squares_(room_),
      distances_(room_ * sizeof(double)),
      ids_(room_),
      order_(room_),
      scratch_(2 * room_) {}

void Refiner::open(const Problem& problem, int64_t begin, int64_t end) {
  for (int64_t query = begin; query < end; ++query) problem.indices[query * problem.k] = -1;
}

template <class T>
void Refiner::measure(int64_t query, const int32_t* ids, int64_t count) {
  const Points reference = problem_.reference;
  const int64_t width = reference.width;
  double *x = query_, *squares = squares_;
  Acc<T>* distances = this->distances<Acc<T>>();
  for (int64_t i = 0; i < width; i += kWidth) {
    const Wide v = load_wide(problem_.queries.row<T>(query) + i, width - i);
    store(x + i, v.low), store(x + i + kLanes<double>, v.high);
  }
  int64_t done = 0;
  for (; done + 4 <= count; done += 4) {
    sum_squares<4, T>(x, reference, ids + done, ids + std::min(done + 4, count - 4),
                      squares + done);
    if ((unchecked_work_ += 4 * (width + 16)) > kWorkPerCheck) {
      unchecked_work_ = 0;
      problem_.job.check();
    }
  }
  for (; done < count; ++done)
    sum_squares<1, T>(x, reference, ids + done, ids + done, squares + done);
  // Apart from the sums, so that no pair waits for the last one's root.
  for (int64_t i = 0; i < count; ++i) distances[i] = static_cast<Acc<T>>(std::sqrt(squares[i]));
  if constexpr (std::is_same_v<T, double>)
    for (int64_t i = 0; i < count; ++i)
      if (!(squares[i] > 1e-280 && squares[i] < 1e300))
        distances[i] = rescaled_distance(x, reference.row<T>(ids[i]), width);
}

template <class T>
double Refiner::merge_as(int64_t query, int32_t* ids, int64_t count) {
  const int64_t k = problem_.k;
  Acc<T>* best = static_cast<Acc<T>*>(problem_.distances) + query * k;
  Acc<T>* distances = this->distances<Acc<T>>();
  int64_t* best_ids = problem_.indices + query * k;
  const auto full = [&] { return best_ids[0] >= 0 && best_ids[k - 1] >= 0; };
  // Among many duplicates only a lower index can win, and that needs no measuring.
  if (!guard_ && full() && best[k - 1] == 0)
    count = std::remove_if(ids, ids + count, [&](auto id) { return id > best_ids[k - 1]; }) - ids;
  measure<T>(query, ids, count);

  const auto lock = guard_ ? std::unique_lock(*guard_) : std::unique_lock<std::mutex>();
  int64_t size = 0;
  if (full()) {
    for (int64_t i = 0; i < count; ++i) {
      const Acc<T> distance = distances[size] = distances[i];
      ids_[size] = ids[i];
      size += (distance < best[k - 1]) | ((distance == best[k - 1]) & (ids[i] < best_ids[k - 1]));
    }
  } else {
    std::copy_n(ids, size = count, +ids_);
  }
  if (size) {
    for (int64_t i = 0; i < k && best_ids[i] >= 0; ++i, ++size)
      distances[size] = best[i], ids_[size] = static_cast<int32_t>(best_ids[i]);
    uint32_t* order = order_;
    order_candidates(distances, ids_, size, scratch_, order);
    for (int64_t i = 0, kept = std::min(size, k); i < kept; ++i)
      best[i] = distances[order[i]], best_ids[i] = ids_[order[i]];
    for (int64_t i = size; i < k; ++i) best[i] = kInfinity, best_ids[i] = -1;
  }
  return full() ? best[k - 1] : kInfinity;
}

double Refiner::merge(int64_t query, int32_t* ids, int64_t count) {
  return with_float_type(problem_.queries.dtype, [&](auto element) {
    return merge_as<decltype(element)>(query, ids, count);
  });
}

void Refiner::close(const Problem& problem, int64_t query, bool finite) {
  with_float_type(problem.queries.dtype, [&](auto element) {
    using Real = Acc<decltype(element)>;
    Real* distances = static_cast<Real*>(problem.distances) + query * problem.k;
    if (int64_t* indices = problem.indices + query * problem.k; indices[0] < 0) {
      std::fill_n(distances, problem.k, finite ? kInfinity : kNaN);
      std::fill_n(indices, problem.k, -1);
    }
    if (problem.estimates)
      static_cast<Real*>(problem.estimates)[query] = hill(distances, problem.k);
  });
}

}  // namespace nk::neighbours
