// The Hill estimate of one query's sorted distances, and its derivative.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/neighbours/problem.h"

namespace nk::neighbours {

template <class Real>
int64_t leading_zeros(const Real* distances, int64_t k) {
  return std::find_if(distances, distances + k, [](Real r) { return r != 0; }) - distances;
}

// Multiplies the ratios in float64, so that most queries take one logarithm.
template <class Real>
Real hill(const Real* distances, int64_t k) {
  const double farthest = distances[k - 1];
  if (!std::isfinite(farthest)) return kNaN;
  const int64_t zeros = leading_zeros(distances, k);
  double sum = 0, excess = 0;  // the product less 1, which keeps the digits of ratios near 1
  for (int64_t i = zeros; i < k; ++i) {
    const double more = (farthest - distances[i]) / distances[i];
    if (const double grown = excess * (1 + more) + more; grown < 1e300) {
      excess = grown;
    } else {
      sum += std::log1p(excess) + (std::log(farthest) - std::log(double{distances[i]}));
      excess = 0;
    }
  }
  sum += std::log1p(excess);
  return sum > 0 ? static_cast<Real>((k - zeros) / sum) : kNaN;
}

template <class Real>
void hill_backward(Real grad, Real estimate, const Real* distances, int64_t k, Real* by_distance) {
  const int64_t zeros = std::isnan(estimate) ? k : leading_zeros(distances, k);
  std::fill_n(by_distance, zeros, Real{0});
  if (zeros == k) return;
  const Real slope = grad * estimate * estimate / (k - zeros);
  for (int64_t i = zeros; i < k; ++i) by_distance[i] = slope / distances[i];
  by_distance[k - 1] *= 1 - (k - zeros);
}

}  // namespace nk::neighbours
