// Single rows in float64, whatever their dtype.
#pragma once

#include <cmath>

#include "cpu/neighbours/lanes.h"
#include "cpu/neighbours/problem.h"

namespace nk::neighbours {

// Sums of float64 squares outside this range have lost digits or may overflow.
constexpr double kLeastSquare = 1e-280, kMostSquare = 1e280;

// A row times `power` times `inverse` has length 1. `power` is 1 unless the squares are out of
// range, and `inverse` is NaN for a row that is zero or not finite.
struct Unit {
  double power, inverse;
};
Unit unit_of(const Points& points, int64_t index);

// Whether a row can have neighbours, and be one.
bool is_usable(const Points& points, int64_t index, Metric metric);

// Writes features [begin, end) of a row, and zeros up to a multiple of kWidth.
void widen(const Points& points, int64_t index, int64_t begin, int64_t end, double* target);

// `widen` of a whole row, at unit length if `unit`. Returns whether what it wrote is finite.
bool read_row(const Points& points, int64_t index, bool unit, double* target);

// These take rows as `widen` writes them.
double dot(const double* x, const double* y, int64_t width);
double largest_magnitude(const double* x, int64_t width);

}  // namespace nk::neighbours
