#include "cpu/neighbours/measure.h"

#include <optional>

#include "cpu/neighbours/rows.h"

namespace nk::neighbours {
namespace {

// Takes kCount rows at once, which hides latency, and fetches the `next` rows meanwhile.
template <int kCount, Metric kMetric, class T>
NK_INLINE void add_rows(const double* x, const Points& points, int64_t begin, int64_t width,
                        const int32_t* ids, const int32_t* next, double* pairs, double* squares) {
  const T *rows[kCount], *ahead[kCount];
  for (int j = 0; j < kCount; ++j)
    rows[j] = points.row<T>(ids[j]) + begin, ahead[j] = points.row<T>(next[j]) + begin;
  Doubles first[kCount] = {}, second[kCount] = {};
  const auto add = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
    const Wide own = load_wide(x + i);
#pragma GCC unroll 4
    for (int j = 0; j < kCount; ++j) {
      __builtin_prefetch(ahead[j] + i);
      const auto [low, high] = load_wide(rows[j] + i, left);
      if constexpr (kMetric == Metric::kEuclidean) {
        first[j] += (own.low - low) * (own.low - low);
        second[j] += (own.high - high) * (own.high - high);
      } else if constexpr (kMetric == Metric::kCosine) {
        first[j] += own.low * low, first[j] += own.high * high;
        second[j] += low * low, second[j] += high * high;
      } else {
        first[j] += own.low * low, second[j] += own.high * high;
      }
    }
  };
  const int64_t whole = width - width % kWidth;
  for (int64_t i = 0; i < whole; i += kWidth) add(i, kWidth);
  if (whole < width) add(whole, width - whole);
#pragma GCC unroll 4
  for (int j = 0; j < kCount; ++j) {
    if constexpr (kMetric == Metric::kCosine)
      squares[j] = sum_lanes(second[j]) + (begin ? squares[j] : 0);
    else
      first[j] += second[j];
    pairs[j] = sum_lanes(first[j]) + (begin ? pairs[j] : 0);
  }
}

template <Metric kMetric, class T>
void add_all(const double* x, const Points points, int64_t begin, int64_t width, const int32_t* ids,
             int64_t count, double* pairs, double* squares) {
  int64_t i = 0;
  for (; i + 4 <= count; i += 4)
    add_rows<4, kMetric, T>(x, points, begin, width, ids + i, ids + std::min(i + 4, count - 4),
                            pairs + i, squares + i);
  for (; i < count; ++i)
    add_rows<1, kMetric, T>(x, points, begin, width, ids + i, ids + i, pairs + i, squares + i);
}

// Divides a row by a power of two near its largest feature, and returns the exponent.
int normalise_exponent(double* x, int64_t width) {
  const double largest = largest_magnitude(x, width);
  if (largest == 0 || largest == kInfinity) return 0;
  const int exponent = std::clamp(std::ilogb(largest), -1000, 1000);
  const double factor = std::ldexp(1.0, -exponent);
  for (int64_t i = 0; i < width; ++i) x[i] *= factor;
  return exponent;
}

// Dividing by the largest feature first makes parallel rows equal to the last bit.
void to_direction(double* x, int64_t width) {
  const double largest = largest_magnitude(x, width);
  for (int64_t i = 0; i < width; ++i) x[i] /= largest;
  const double inverse = 1 / std::sqrt(dot(x, x, width));
  for (int64_t i = 0; i < width; ++i) x[i] *= inverse;
}

// For usable rows whose sums are out of range, or cancel.
class CarefulMeasure {
 public:
  CarefulMeasure(const Problem& problem, int64_t query)
      : problem_(problem), width_(problem.queries.width), x_(room()), y_(room()) {
    widen(problem.queries, query, 0, width_, x_);
    if (problem.metric == Metric::kCosine) to_direction(x_, width_);
    if (problem.metric == Metric::kInnerProduct) exponent_ = normalise_exponent(x_, width_);
  }

  double operator()(int64_t id) const {
    widen(problem_.reference, id, 0, width_, y_);
    if (problem_.metric == Metric::kInnerProduct) {
      const int exponent = exponent_ + normalise_exponent(y_, width_);
      return 0 - std::ldexp(dot(x_, y_, width_), exponent);
    }
    if (problem_.metric == Metric::kCosine) to_direction(y_, width_);
    for (int64_t i = 0; i < width_; ++i) y_[i] -= x_[i];
    if (problem_.metric == Metric::kCosine) return std::min(dot(y_, y_, width_) / 2, 2.0);
    const int exponent = normalise_exponent(y_, width_);
    return std::ldexp(std::sqrt(dot(y_, y_, width_)), exponent);
  }

 private:
  int64_t room() const { return round_up(width_, kWidth); }

  const Problem& problem_;
  const int64_t width_;
  Buffer<double> x_, y_;
  int exponent_ = 0;
};

}  // namespace

void add_run(const Problem& problem, int64_t query, const int32_t* ids, int64_t count,
             int64_t begin, Sums& sums) {
  const int64_t width = std::min(kRun, problem.queries.width - begin);
  alignas(64) double x[kRun];
  widen(problem.queries, query, begin, begin + width, x);
  if (problem.metric == Metric::kCosine)
    sums.own_square = dot(x, x, width) + (begin ? sums.own_square : 0);
  with_float_type(problem.reference.dtype, [&](auto element) {
    using T = decltype(element);
    const auto add = problem.metric == Metric::kEuclidean ? add_all<Metric::kEuclidean, T>
                     : problem.metric == Metric::kCosine  ? add_all<Metric::kCosine, T>
                                                          : add_all<Metric::kInnerProduct, T>;
    add(x, problem.reference, begin, width, ids, count, sums.pairs, sums.squares);
  });
}

template <class Real>
int64_t finish_sums(const Problem& problem, int64_t query, int32_t* ids, int64_t count,
                    const Sums& sums, Real* values) {
  // The squares of narrower types are always in range. 1 - cos keeps 16 digits after the point, so
  // below kLeastCosine it has too few of its own.
  constexpr bool kDouble = std::is_same_v<Real, double>;
  constexpr double kLeast = kDouble ? kLeastSquare : 0, kLeastCosine = kDouble ? 1e-2 : 1e-6;
  const double *pairs = sums.pairs, *squares = sums.squares, own = sums.own_square;
  int64_t doubtful = 0;
  const auto fill = [&](auto value_of) {
    for (int64_t i = 0; i < count; ++i) {
      const auto [value, sound] = value_of(i);
      values[i] = sound ? static_cast<Real>(value) : kNaN;
      doubtful += !sound;
    }
  };
  if (problem.metric == Metric::kEuclidean) {
    fill([&](int64_t i) {
      return std::pair(std::sqrt(pairs[i]), (pairs[i] >= kLeast) & (pairs[i] < kMostSquare));
    });
  } else if (problem.metric == Metric::kInnerProduct) {
    fill([&](int64_t i) { return std::pair(0 - pairs[i], std::abs(pairs[i]) < kMostSquare); });
  } else {
    const auto in_range = [](double square) { return (square > 1e-140) & (square < 1e140); };
    fill([&](int64_t i) {
      const double value = lesser(2.0, 1 - pairs[i] / std::sqrt(own * squares[i]));
      return std::pair(value, in_range(own) & in_range(squares[i]) & (value > kLeastCosine));
    });
  }
  if (!doubtful) return count;
  if (!is_usable(problem.queries, query, problem.metric)) return 0;

  std::optional<CarefulMeasure> careful;
  int64_t kept = 0;
  for (int64_t i = 0; i < count; ++i) {
    Real value = values[i];
    if (std::isnan(value)) {
      if (problem.metric != Metric::kInnerProduct &&
          same_bytes(problem.queries, query, problem.reference, ids[i])) {
        value = 0;
      } else {
        if (!is_usable(problem.reference, ids[i], problem.metric)) continue;
        if (!careful) careful.emplace(problem, query);
        value = static_cast<Real>((*careful)(ids[i]));
      }
    }
    values[kept] = value, ids[kept++] = ids[i];
  }
  return kept;
}

template int64_t finish_sums(const Problem&, int64_t, int32_t*, int64_t, const Sums&, float*);
template int64_t finish_sums(const Problem&, int64_t, int32_t*, int64_t, const Sums&, double*);

}  // namespace nk::neighbours
