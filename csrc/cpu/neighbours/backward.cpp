// Gradients of the distances. Each output row gathers its own terms in a fixed order, so there are
// no atomics and the result does not depend on the number of threads.
#include <numeric>
#include <vector>

#include "cpu/neighbours/hill.h"
#include "cpu/neighbours/rows.h"
#include "cpu/neighbours/search.h"
#include "cpu/neighbours/sets.h"

namespace nk::neighbours {
namespace {

// A pair's share of the gradient of the row at one of its ends.
template <class Real>
struct Pull {
  Real grad, distance;
  int32_t other;
};

// A row, or its offset from the row that is being differentiated, times `factor` times `weight`.
// The two are kept apart because their product can overflow when the gradient does not.
template <class T, class Sum>
struct Term {
  const T* row;
  Sum factor, weight;
};

template <class Sum, class T>
NK_INLINE Vec<Sum> load_in(const T* source, int64_t count) {
  if constexpr (std::is_same_v<Sum, Acc<T>>)
    return load_some(source, count);
  else
    return load_wide(source, count).low;
}

// target = Σ (own - row)·factor·weight if kOffsets, and otherwise scale·Σ row·weight.
template <int kVectors, bool kWhole, bool kOffsets, class T, class Sum>
NK_INLINE void sum_columns(const T* own, const Term<T, Sum>* term, const Term<T, Sum>* end,
                           Sum scale, int64_t column, int64_t width, T* target) {
  constexpr int kStep = kLanes<Sum>;
  const int64_t count = kWhole ? kStep : std::min<int64_t>(kStep, width - column);
  Vec<Sum> x[kVectors] = {}, sums[kVectors] = {};
  for (int i = 0; kOffsets && i < kVectors; ++i)
    x[i] = load_in<Sum>(own + column + i * kStep, count);
  for (; term != end; ++term) {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      const Vec<Sum> other = load_in<Sum>(term->row + column + i * kStep, count);
      sums[i] += (kOffsets ? (x[i] - other) * term->factor : other) * term->weight;
    }
  }
  for (int i = 0; i < kVectors; ++i) {
    if (!kOffsets) sums[i] *= scale;
    if constexpr (std::is_same_v<Sum, Acc<T>>)
      store_some(target + column + i * kStep, sums[i], count);
    else
      store_some(target + column + i * kStep, to_floats({sums[i], Doubles{}}), count);
  }
}

template <bool kOffsets, class T, class Sum>
void sum_terms(const T* own, const std::vector<Term<T, Sum>>& terms, Sum scale, int64_t width,
               T* target) {
  constexpr int kStep = kLanes<Sum>, kMany = kOffsets ? kRegisters / 4 : 8;
  const Term<T, Sum>*begin = terms.data(), *end = begin + terms.size();
  int64_t column = 0;
  for (; column + kMany * kStep <= width; column += kMany * kStep)
    sum_columns<kMany, true, kOffsets>(own, begin, end, scale, column, width, target);
  for (; column + 2 * kStep <= width; column += 2 * kStep)
    sum_columns<2, true, kOffsets>(own, begin, end, scale, column, width, target);
  for (; column < width; column += kStep)
    sum_columns<1, false, kOffsets>(own, begin, end, scale, column, width, target);
}

// Sums the pulls on one row after another.
template <class T>
class RowGradient {
 public:
  using Real = Acc<T>;

  std::vector<Pull<Real>> pulls;

  void euclidean(const T* own, const Points& others, T* target) {
    static constexpr Real kLeast = std::numeric_limits<Real>::min();
    fill(terms_, [&](const Pull<Real>& pull) {
      const auto [grad, distance, other] = pull;
      return Term<T, Real>{others.row<T>(other), 1 / std::max(distance, kLeast),
                           distance < kLeast ? grad * (kLeast / distance) : grad};
    });
    sum_terms<true>(own, terms_, Real{1}, others.width, target);
  }

  void inner_product(const T* own, const Points& others, T* target) {
    fill(terms_, [&](const Pull<Real>& pull) {
      return Term<T, Real>{others.row<T>(pull.other), 1, pull.grad};
    });
    sum_terms<false>(own, terms_, Real{1}, others.width, target);
  }

  // With unit rows u and v, the gradient of 1 - cos is (cos·u - v) / |x|. At small angles those
  // cancel, so they are summed in float64, as are rows of extreme lengths.
  void cosine(const T* own, double own_inverse, const Points& others, const double* inverses,
              T* target) {
    const auto is_moderate = [](double inverse) { return inverse > 1e-12 && inverse < 1e12; };
    bool is_plain = is_moderate(own_inverse);
    double along = 0;
    for (const auto& [grad, distance, other] : pulls) {
      is_plain &= distance > 0.01 && is_moderate(inverses[other]);
      along += grad * (1 - double{distance});
    }
    const auto sum = [&](auto& terms, auto zero) {
      using Sum = decltype(zero);
      fill(terms, [&](const Pull<Real>& pull) {
        return Term<T, Sum>{others.row<T>(pull.other), 1,
                            static_cast<Sum>(-pull.grad * inverses[pull.other])};
      });
      if (!pulls.empty()) terms.push_back({own, 1, static_cast<Sum>(along * own_inverse)});
      sum_terms<false>(own, terms, static_cast<Sum>(own_inverse), others.width, target);
    };
    is_plain ? sum(terms_, Real{}) : sum(wide_terms_, double{});
  }

 private:
  template <class Terms, class Make>
  NK_INLINE void fill(Terms& terms, Make make) const {
    terms.resize(pulls.size());
    std::transform(pulls.begin(), pulls.end(), terms.begin(), make);
  }

  std::vector<Term<T, Real>> terms_;
  std::vector<Term<T, double>> wide_terms_;
};

template <class Body>
void in_batches(int64_t rows, int workers, Body body) {
  constexpr int64_t kBatch = 32;
  parallel_tasks(ceil_div(rows, kBatch), workers, [&](int64_t task, int) {
    body(task * kBatch, std::min(rows, (task + 1) * kBatch));
  });
}

template <class T>
struct Gradient {
  using Real = Acc<T>;

  Points queries, reference;
  Metric metric;
  bool self;
  int64_t k;
  const Real *grad, *distances;
  const int64_t* indices;
  T *to_queries, *to_reference;

  bool counts(int64_t pair) const {
    const bool has_slope = distances[pair] > 0 && distances[pair] < kInfinity;
    return (has_slope || metric == Metric::kInnerProduct) && indices[pair] >= 0 &&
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
        incoming[starts[shift + indices[pair] + 1]++] = {grad[pair], distances[pair],
                                                         static_cast<int32_t>(query)};
      });

    // The inverse length of each row that is part of a pair.
    std::vector<double> inverses(metric == Metric::kCosine ? shift + reference.count : 0);
    if (!inverses.empty())
      each_pair([&](int64_t query, int64_t pair) {
        inverses[query] = inverses[shift + indices[pair]] = 1;
      });
    in_batches(inverses.size(), workers, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (!inverses[row]) continue;
        const Unit unit = row < shift ? unit_of(queries, row) : unit_of(reference, row - shift);
        inverses[row] = unit.power * unit.inverse;
      }
    });

    in_batches(rows, workers, [&](int64_t begin, int64_t end) {
      RowGradient<T> gradient;
      gradient.pulls.reserve(4 * k);
      for (int64_t row = begin; row < end; ++row) {
        gradient.pulls.assign(incoming + starts[row], incoming + starts[row + 1]);
        const bool is_query = row < queries.count;
        for (int64_t pair = row * k; is_query && pair < (row + 1) * k; ++pair)
          if (counts(pair))
            gradient.pulls.push_back(
                {grad[pair], distances[pair], static_cast<int32_t>(indices[pair])});
        const int64_t index = is_query ? row : row - shift;
        const T* own = (is_query ? queries : reference).template row<T>(index);
        const Points& others = is_query ? reference : queries;
        T* target = (is_query ? to_queries : to_reference) + index * queries.width;
        if (metric == Metric::kCosine)
          gradient.cosine(own, inverses[row], others, &inverses[is_query ? shift : 0], target);
        else if (metric == Metric::kInnerProduct)
          gradient.inner_product(own, others, target);
        else
          gradient.euclidean(own, others, target);
      }
    });
  }
};

}  // namespace

void backward(const View& grad, const View& x, const std::optional<View>& reference, Metric metric,
              const std::optional<View>& estimates, const View& distances, const View& indices,
              const View& to_x, const std::optional<View>& to_reference) {
  const View& y = reference ? *reference : x;
  const int64_t queries = Points(x).count, points = Points(y).count;
  const int64_t width = x.shape.back(), k = indices.shape.back();
  const double work = (1.0 * queries * k + (to_reference ? points : 0)) * (width + 64) / 8;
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
                  metric,
                  !reference,
                  k,
                  estimates ? by_distance : grad.as<Real>() + first * k,
                  found,
                  indices.as<int64_t>() + first * k,
                  to_x.as<T>() + first * width,
                  to_reference ? to_reference->as<T>() + set * points * width : nullptr}
          .run(workers);
    };
    for_each_set(x.shape.size() > 2 ? x.shape[0] : 1, work,
                 [&](int64_t begin, int64_t end, int workers) {
                   for (int64_t set = begin; set < end; ++set) run(set, workers);
                 });
  });
}

}  // namespace nk::neighbours
