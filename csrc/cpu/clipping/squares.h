// Sums of squares, taken in the accumulator's precision and again in float64 if they leave its
// range.
#pragma once

#include <algorithm>
#include <limits>

#include "cpu/simd.h"

namespace nk {

// Elements summed in the lanes of one float32 vector before the sum moves to float64.
constexpr int64_t kSquaresStrip = 128 * kLanes<float>;

template <class T>
double wide_squares(const T* values, int64_t count) {
  constexpr int L = kLanes<Acc<T>>, kWide = kLanes<double>;
  Vec<double> sums[L / kWide] = {};
  for (int64_t i = 0; i < count; i += L) {
    const auto v = load_some(values + i, count - i);
    Vec<Acc<T>, kWide> parts[L / kWide];
    std::memcpy(parts, &v, sizeof v);
    for (int part = 0; part < L / kWide; ++part) {
      const auto wide = __builtin_convertvector(parts[part], Vec<double>);
      sums[part] += wide * wide;
    }
  }
  double total = 0;
  for (const auto& sum : sums) total += sum_lanes(sum);
  return total;
}

// The sum of the lanes of `squares`, which holds those of the `count` values.
template <class T>
NK_INLINE double checked_squares(Vec<Acc<T>> squares, const T* values, int64_t count) {
  const Acc<T> sum = sum_lanes(squares);
  if (std::is_same_v<T, double> || (sum > 1e-28f && sum <= std::numeric_limits<float>::max()))
    return sum;
  return wide_squares(values, count);
}

template <class T>
double sum_squares(const T* values, int64_t count) {
  constexpr int L = kLanes<Acc<T>>;
  double total = 0;
  for (; count > 0; values += kSquaresStrip, count -= kSquaresStrip) {
    const int64_t length = std::min(count, kSquaresStrip);
    Vec<Acc<T>> sums[4] = {};
    int64_t i = 0;
    for (; i + 4 * L <= length; i += 4 * L) {
      for (int j = 0; j < 4; ++j) {
        const auto v = load(values + i + j * L);
        sums[j] += v * v;
      }
    }
    for (; i < length; i += L) {
      const auto v = load_some(values + i, length - i);
      sums[0] += v * v;
    }
    total += checked_squares((sums[0] + sums[1]) + (sums[2] + sums[3]), values, length);
  }
  return total;
}

}  // namespace nk
