// Gradients of the distances. Each output row gathers its own terms in a fixed order, so there are
// no atomics and the result does not depend on the number of threads.
#include <numeric>
#include <vector>

#include "cpu/neighbours/hill.h"
#include "cpu/neighbours/lanes.h"
#include "cpu/neighbours/search.h"
#include "cpu/neighbours/sets.h"

namespace nk::neighbours {
namespace {

// A term of a row's gradient: (row - other) * inverse * weight. The two factors are kept apart
// because their product can overflow when the gradient does not.
template <class Real>
struct Pull {
  Pull() = default;
  Pull(Real grad, Real distance, int64_t row) : other(static_cast<int32_t>(row)) {
    constexpr Real kLeast = std::numeric_limits<Real>::min();
    inverse = 1 / std::max(distance, kLeast);
    weight = distance < kLeast ? grad * (kLeast / distance) : grad;
  }

  Real inverse, weight;
  int32_t other;
};

template <int kVectors, bool kWhole, class T>
NK_INLINE void sum_columns(const T* own, const Points& others, const Pull<Acc<T>>* begin,
                           const Pull<Acc<T>>* end, int64_t column, T* target) {
  constexpr int kStep = kLanes<Acc<T>>;
  const int64_t count = kWhole ? kStep : others.width - column;
  Vec<Acc<T>> x[kVectors], sums[kVectors] = {};
  for (int i = 0; i < kVectors; ++i) x[i] = load_some(own + column + i * kStep, count);
  for (; begin != end; ++begin) {
    const T* other = others.row<T>(begin->other) + column;
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i)
      sums[i] += (x[i] - load_some(other + i * kStep, count)) * begin->inverse * begin->weight;
  }
  for (int i = 0; i < kVectors; ++i) store_some(target + column + i * kStep, sums[i], count);
}

template <class T>
void sum_pulls(const T* own, const Points& others, const Pull<Acc<T>>* begin,
               const Pull<Acc<T>>* end, T* target) {
  constexpr int kStep = kLanes<Acc<T>>, kMany = kRegisters / 4;
  int64_t column = 0;
  for (; column + kMany * kStep <= others.width; column += kMany * kStep)
    sum_columns<kMany, true>(own, others, begin, end, column, target);
  for (; column + 2 * kStep <= others.width; column += 2 * kStep)
    sum_columns<2, true>(own, others, begin, end, column, target);
  for (; column < others.width; column += kStep)
    sum_columns<1, false>(own, others, begin, end, column, target);
}

template <class T>
struct Gradient {
  using Real = Acc<T>;

  Points queries, reference;
  bool self;
  int64_t k;
  const Real *grad, *distances;
  const int64_t* indices;
  T *to_queries, *to_reference;

  bool counts(int64_t pair) const {
    return distances[pair] > 0 && distances[pair] < kInfinity && indices[pair] >= 0 &&
           indices[pair] < reference.count;
  }

  // Rows are numbered queries first; in a self-search the reference rows are those same rows.
  void run(int workers) const {
    const bool both_ends = self || to_reference;
    const int64_t shift = self ? 0 : queries.count;
    const int64_t rows = both_ends ? shift + reference.count : queries.count;
    const auto each_pair = [&](auto body) {
      for (int64_t query = 0, pair = 0; query < queries.count; ++query)
        for (int64_t j = 0; j < k; ++j, ++pair)
          if (counts(pair)) body(query, pair);
    };
    // A counting sort of the pairs by their far end. Filling moves each start to the next row's.
    std::vector<int64_t> starts(rows + 2);
    if (both_ends) each_pair([&](int64_t, int64_t pair) { ++starts[shift + indices[pair] + 2]; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    const Buffer<Pull<Real>> incoming(starts.back());
    if (both_ends)
      each_pair([&](int64_t query, int64_t pair) {
        incoming[starts[shift + indices[pair] + 1]++] = {grad[pair], distances[pair], query};
      });

    constexpr int64_t kBatch = 32;
    parallel_tasks(ceil_div(rows, kBatch), workers, [&](int64_t task, int) {
      std::vector<Pull<Real>> pulls;
      pulls.reserve(4 * k);
      for (int64_t row = task * kBatch; row < std::min(rows, (task + 1) * kBatch); ++row) {
        pulls.assign(incoming + starts[row], incoming + starts[row + 1]);
        const bool is_query = row < queries.count;
        for (int64_t pair = row * k; is_query && pair < (row + 1) * k; ++pair)
          if (counts(pair)) pulls.emplace_back(grad[pair], distances[pair], indices[pair]);
        const int64_t index = is_query ? row : row - shift;
        sum_pulls((is_query ? queries : reference).template row<T>(index),
                  is_query ? reference : queries, pulls.data(), pulls.data() + pulls.size(),
                  (is_query ? to_queries : to_reference) + index * queries.width);
      }
    });
  }
};

}  // namespace

void backward(const View& grad, const View& x, const std::optional<View>& reference,
              const std::optional<View>& estimates, const View& distances, const View& indices,
              const View& to_x, const std::optional<View>& to_reference) {
  const View& y = reference ? *reference : x;
  const int64_t queries = x.shape[1], width = x.shape[2], k = indices.shape[2];
  const double work = (1.0 * queries * k + (to_reference ? y.shape[1] : 0)) * (width + 64) / 8;
  with_float_type(x.dtype, [&](auto element) {
    using T = decltype(element);
    using Real = Acc<T>;
    const auto run = [&](int64_t set, int workers) {
      const int64_t first = set * queries;
      const Real* found = distances.as<Real>() + first * k;
      const Buffer<Real> by_distance(estimates ? queries * k : 0);
      for (int64_t i = 0; estimates && i < queries; ++i)
        hill_backward(grad.as<Real>()[first + i], estimates->as<Real>()[first + i], found + i * k,
                      k, by_distance + i * k);
      Gradient<T>{Points(x, set),
                  Points(y, set),
                  !reference,
                  k,
                  estimates ? by_distance : grad.as<Real>() + first * k,
                  found,
                  indices.as<int64_t>() + first * k,
                  to_x.as<T>() + first * width,
                  to_reference ? to_reference->as<T>() + set * y.shape[1] * width : nullptr}
          .run(workers);
    };
    for_each_set(x.shape[0], work, [&](int64_t begin, int64_t end, int workers) {
      for (int64_t set = begin; set < end; ++set) run(set, workers);
    });
  });
}

}  // namespace nk::neighbours
