#include "cpu/neighbours/refiner.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/neighbours/hill.h"
#include "cpu/neighbours/lanes.h"

namespace nk::neighbours {
namespace {

constexpr int kTogether = 4;                 // candidates measured at once, to hide latency
constexpr int64_t kWorkPerCheck = 1 << 22;   // features
constexpr int64_t kMostRanked = 8 * kWidth;  // beyond this a radix sort beats counting ranks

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

// Orders [0, count) by 16-bit keys.
void radix_order(const uint32_t* keys, int64_t count, uint32_t* spare, uint32_t* order) {
  uint32_t low[257] = {}, high[257] = {};
  for (int64_t i = 0; i < count; ++i) ++low[(keys[i] & 255) + 1], ++high[(keys[i] >> 8) + 1];
  std::partial_sum(low, low + 256, low);
  std::partial_sum(high, high + 256, high);
  for (int64_t i = 0; i < count; ++i) spare[low[keys[i] & 255]++] = i;
  for (int64_t i = 0; i < count; ++i) order[high[keys[spare[i]] >> 8]++] = spare[i];
}

// The same for a few keys, without a branch that depends on them.
void rank_order(const uint32_t* keys, int64_t count, uint32_t* spare, uint32_t* order) {
  for (int i = 0; i < count; i += kWidth) {
    const Ints distinct = load_as<Ints>(keys + i) << 8 | (lane_numbers() + i);
    std::memcpy(spare + i, &distinct, sizeof distinct);
  }
  for (int first = 0; first < count; first += 2 * kWidth) {
    const Ints a = load_as<Ints>(spare + first), b = load_as<Ints>(spare + first + kWidth);
    Ints ranks[2] = {};
    for (int i = 0; i < count; ++i) {
      const Ints other = broadcast<int32_t>(spare[i]);
      ranks[0] -= other < a;
      ranks[1] -= other < b;
    }
    const auto places = bit_cast<std::array<int32_t, 2 * kWidth>>(ranks);
    for (int i = 0; i < std::min<int>(2 * kWidth, count - first); ++i) order[places[i]] = first + i;
  }
}

}  // namespace

Refiner::Refiner(const Problem& problem, int64_t most_candidates, std::mutex* guard)
    : problem_(problem),
      guard_(guard),
      room_(most_candidates + problem.k + 2 * kWidth),
      query_(padded(problem.queries.width, kWidth)),
      distances_(room_ * sizeof(double)),
      ids_(room_),
      keys_(room_),
      order_(room_),
      spare_(room_) {}

void Refiner::open(const Problem& problem, int64_t begin, int64_t end) {
  for (int64_t query = begin; query < end; ++query) problem.indices[query * problem.k] = -1;
}

// A pair's sum is formed in one fixed order, so it does not depend on the other candidates.
template <class T>
void Refiner::measure(int64_t query, const int32_t* ids, int64_t count) {
  const Points reference = problem_.reference;
  const int64_t width = reference.width, whole = width - width % kWidth;
  double* x = query_;
  Acc<T>* distances = this->distances<Acc<T>>();
  for (int64_t i = 0; i < width; i += kWidth) {
    const Wide v = load_wide(problem_.queries.row<T>(query) + i, width - i);
    store(x + i, v.low), store(x + i + kLanes<double>, v.high);
  }
  for (int64_t first = 0; first < count; first += kTogether) {
    const T *rows[kTogether], *next[kTogether];
    Doubles sums[kTogether][2] = {};
    for (int j = 0; j < kTogether; ++j) {
      rows[j] = reference.row<T>(ids[std::min(first + j, count - 1)]);
      next[j] = reference.row<T>(ids[std::min(first + j + kTogether, count - 1)]);
    }
    const auto add = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
      const Wide own = load_wide(x + i);
#pragma GCC unroll 4
      for (int j = 0; j < kTogether; ++j) {
        __builtin_prefetch(next[j] + i);
        const Wide other = load_wide(rows[j] + i, left);
        const Doubles low = own.low - other.low, high = own.high - other.high;
        sums[j][0] += low * low;
        sums[j][1] += high * high;
      }
    };
    for (int64_t i = 0; i < whole; i += kWidth) add(i, kWidth);
    if (whole < width) add(whole, width - whole);
    Vec<double, kTogether> squares;
#pragma GCC unroll 4
    for (int j = 0; j < kTogether; ++j) squares[j] = sum_lanes(sums[j][0] + sums[j][1]);
    for (int j = 0; j < kTogether; ++j)
      distances[first + j] = static_cast<Acc<T>>(std::sqrt(squares[j]));
    if constexpr (std::is_same_v<T, double>)
      for (int j = 0; j < kTogether; ++j)
        if (!(squares[j] > 1e-280 && squares[j] < 1e300))
          distances[first + j] = rescaled_distance(x, rows[j], width);
    if ((unchecked_work_ += kTogether * (width + 16)) > kWorkPerCheck) {
      unchecked_work_ = 0;
      problem_.job.check();
    }
  }
}

// Sorts coarse keys first, which leaves few entries for comparisons and their mispredictions.
template <class Real>
const uint32_t* Refiner::order(int64_t count) {
  using V = Vec<Real>;
  Real* distances = this->distances<Real>();
  uint32_t *keys = keys_, *order = order_;
  store(distances + count, broadcast(distances[0]));
  V lows = load(distances), highs = lows;
  for (int64_t i = 0; i < count; i += kLanes<Real>)
    lows = lesser(lows, load(distances + i)), highs = greater(highs, load(distances + i));
  const Real low = least_lane(lows), scale = 65535 / (greatest_lane(highs) - low);
  for (int64_t i = 0; i < count; i += kLanes<Real>) {
    const V level = lesser((load(distances + i) - low) * scale, broadcast<Real>(65535));
    const auto key = __builtin_convertvector(scale > 0 && scale < kInfinity ? level : V{},
                                             Vec<int32_t, kLanes<Real>>);
    std::memcpy(keys + i, &key, sizeof key);
  }
  (count <= kMostRanked ? rank_order : radix_order)(keys, count, spare_, order);
  for (int64_t begin = 0, end; begin + 1 < count; begin = end) {
    for (end = begin + 1; end < count && keys[order[end]] == keys[order[begin]];) ++end;
    if (end - begin > 1)
      std::sort(order + begin, order + end, [&](uint32_t a, uint32_t b) {
        return distances[a] != distances[b] ? distances[a] < distances[b] : ids_[a] < ids_[b];
      });
  }
  return order;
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
    const uint32_t* sorted = order<Acc<T>>(size);
    for (int64_t i = 0; i < std::min(size, k); ++i)
      best[i] = distances[sorted[i]], best_ids[i] = ids_[sorted[i]];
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
