#include "cpu/neighbours/quantiser.h"

#include <algorithm>

#include "cpu/neighbours/rows.h"

namespace nk::neighbours {
namespace {

constexpr int kTriples = 4, kSamples = 3 * kTriples;

int64_t sampled(const Points& points, int i) { return points.count * (2 * i + 1) / (2 * kSamples); }

// Writes the mean of a few medians of three, which one wild row cannot move, and returns the
// power of two that brings the medians' spread near 1.
template <class T>
double locate(const Points& points, double least_spread, double* origin) {
  using Real = Acc<T>;
  using V = Vec<Real>;
  const auto sample = [&](int i, int64_t column) {
    const T* row = points.row<T>(sampled(points, i));
    const V v = load_some(row + column, points.width - column);
    return v - v == 0 ? v : V{};
  };
  V spread{}, size{};
  for (int64_t column = 0; column < points.width; column += kLanes<Real>) {
    V mean{}, previous{};
    for (int i = 0; i < kTriples; ++i) {
      const V a = sample(i, column), b = sample(i + kTriples, column);
      const V median =
          greater(lesser(a, b), lesser(greater(a, b), sample(i + 2 * kTriples, column)));
      const V part = median / kTriples;
      if (i) spread = greater(spread, greater(part - previous, previous - part));
      mean += previous = part;
    }
    size = greater(size, greater(mean, -mean));
    for (int lane = 0; lane < kLanes<Real>; ++lane) origin[column + lane] = mean[lane];
  }
  const double offset = greatest_lane(size), unit = greatest_lane(spread);
  if (offset == 0 && unit == 0) return 1;
  constexpr int kLimit = std::numeric_limits<Real>::max_exponent - 2;
  const int exponent = std::ilogb(unit > least_spread ? std::max(unit, offset * 0x1p-60) : offset);
  return std::ldexp(1.0, -std::clamp(exponent, -kLimit, kLimit));
}

// Whether each usable row is whole numbers, and is short enough for float32 scores to hold a
// fraction too. Under cosine its length must be 1 already.
bool is_small_and_whole(const Points& points, Metric metric) {
  return with_float_type(points.dtype, [&](auto element) {
    using T = decltype(element);
    using Real = Acc<T>;
    const Real most = metric == Metric::kCosine ? 1 : 2048,
               shift = 1.5 / std::numeric_limits<Real>::epsilon();
    for (int64_t row = 0; row < points.count; ++row) {
      Vec<Real> squares{}, fractions{};
      for (int64_t i = 0; i < points.width; i += kLanes<Real>) {
        const Vec<Real> v = load_some(points.row<T>(row) + i, points.width - i),
                        fraction = (v + shift) - shift - v;
        squares += v * v, fractions += greater(fraction, -fraction);
      }
      if (!(sum_lanes(squares) <= most && sum_lanes(fractions) == 0) &&
          is_usable(points, row, metric))
        return false;
    }
    return true;
  });
}

}  // namespace

Quantiser::Quantiser(int64_t width)
    : unit(false), scale(1), origin(round_up(width, kWidth)), resolution(0), reach(kExtent / 2) {
  std::fill_n(+origin, round_up(width, kWidth), 0.0);
}

Quantiser::Quantiser(const Points& points, Metric metric) : Quantiser(points.width) {
  const int64_t width = round_up(points.width, kWidth);
  unit = metric == Metric::kCosine;
  if (unit) {
    const Buffer<double> rows(kSamples * width);
    for (int i = 0; i < kSamples; ++i) read_row(points, sampled(points, i), true, rows + i * width);
    // Parallel rows differ by their roundings, which are no guide to the spread of the others.
    scale = locate<double>(Points(rows, DType::kFloat64, kSamples, width), 0x1p-40, origin);
    // What float64 loses of a unit row. It is more than the least angle that float32 results hold.
    resolution = static_cast<float>((width + 16) * 0x1p-52 * scale);
  } else {
    with_float_type(points.dtype, [&](auto element) {
      using Limits = std::numeric_limits<Acc<decltype(element)>>;
      scale = locate<decltype(element)>(points, 0, origin);
      resolution = static_cast<float>(2 * (Limits::denorm_min() * scale));
      reach = static_cast<float>(std::min<double>(kExtent, Limits::max() * scale) / 2);
    });
  }
  for (int64_t i = 0; i < width; ++i) origin[i] *= scale;
}

Quantiser::Quantiser(const Problem& problem) : Quantiser(problem.reference, problem.metric) {
  const Points &queries = problem.queries, &points = problem.reference;
  if (!is_small_and_whole(queries, problem.metric) ||
      !(problem.self || is_small_and_whole(points, problem.metric)))
    return;
  std::fill_n(+origin, round_up(points.width, kWidth), 0.0);
  scale = 1, resolution = 0, reach = kExtent / 2;
  tie_break = 0.25f / std::max(queries.count, points.count);
}

}  // namespace nk::neighbours
