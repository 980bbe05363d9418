#include "cpu/neighbours/rows.h"

namespace nk::neighbours {
namespace {

template <class T>
NK_INLINE double sum_of_squares(const T* row, int64_t width, double power) {
  Wide sums[2] = {};
  const auto add = [&](Wide& sum, int64_t i, int64_t left) __attribute__((always_inline)) {
    Wide v = load_wide(row + i, left);
    v.low *= power, v.high *= power;
    sum.low += v.low * v.low, sum.high += v.high * v.high;
  };
  int64_t i = 0;
  for (; i + 2 * kWidth <= width; i += 2 * kWidth)
    add(sums[0], i, kWidth), add(sums[1], i + kWidth, kWidth);
  for (; i < width; i += kWidth) add(sums[0], i, width - i);
  return sum_lanes((sums[0].low + sums[0].high) + (sums[1].low + sums[1].high));
}

bool is_finite(const Points& points, int64_t index) {
  return with_float_type(points.dtype, [&](auto element) {
    using T = decltype(element);
    Vec<Acc<T>> zeros{};
    for (int64_t i = 0; i < points.width; i += kLanes<Acc<T>>)
      zeros += 0 * load_some(points.row<T>(index) + i, points.width - i);
    return sum_lanes(zeros) == 0;
  });
}

}  // namespace

Unit unit_of(const Points& points, int64_t index) {
  double power = 1, sum = with_float_type(points.dtype, [&](auto element) {
                      return sum_of_squares(points.row<decltype(element)>(index), points.width, 1);
                    });
  if (points.dtype == DType::kFloat64 && (sum < kLeastSquare || sum > kMostSquare)) {
    power = sum > 1 ? 0x1p-600 : 0x1p600;
    sum = sum_of_squares(points.row<double>(index), points.width, power);
  }
  return {power, sum > 0 && sum < kInfinity ? 1 / std::sqrt(sum) : kNaN};
}

bool is_usable(const Points& points, int64_t index, Metric metric) {
  return metric == Metric::kCosine ? !std::isnan(unit_of(points, index).inverse)
                                   : is_finite(points, index);
}

void widen(const Points& points, int64_t index, int64_t begin, int64_t end, double* target) {
  with_float_type(points.dtype, [&](auto element) {
    const auto* source = points.row<decltype(element)>(index) + begin;
    const int64_t width = end - begin, whole = width - width % kWidth;
    for (int64_t i = 0; i < whole; i += kWidth) store_wide(target + i, load_wide(source + i));
    if (whole < width) store_wide(target + whole, load_wide(source + whole, width - whole));
  });
}

bool read_row(const Points& points, int64_t index, bool unit, double* target) {
  widen(points, index, 0, points.width, target);
  if (!unit) return is_finite(points, index);
  const auto [power, inverse] = unit_of(points, index);
  for (int64_t i = 0; i < points.width; i += kLanes<double>)
    store(target + i, load(target + i) * power * inverse);
  return !std::isnan(inverse);
}

double dot(const double* x, const double* y, int64_t width) {
  Wide sum{};
  for (int64_t i = 0; i < width; i += kWidth) {
    const Wide a = load_wide(x + i), b = load_wide(y + i);
    sum.low += a.low * b.low, sum.high += a.high * b.high;
  }
  return sum_lanes(sum.low + sum.high);
}

double largest_magnitude(const double* x, int64_t width) {
  Doubles most{};
  for (int64_t i = 0; i < width; i += kLanes<double>)
    most = greater(most, greater(load(x + i), -load(x + i)));
  return greatest_lane(most);
}

}  // namespace nk::neighbours
