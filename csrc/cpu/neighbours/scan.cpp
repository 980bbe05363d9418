// A search for a few queries, which reads the reference once, as it stands, at the speed of memory.
#include "cpu/neighbours/rows.h"
#include "cpu/neighbours/screen.h"
#include "cpu/neighbours/search.h"

namespace nk::neighbours {
namespace {

enum class Term { kSquaredOffset, kProduct, kSquare };

constexpr int kRowsTogether = std::min(kWidth, 8);

template <class T>
class Scanner : public Scorer {
 public:
  Scanner(const Problem& problem, int64_t slots)
      : problem_(problem),
        width_(problem.queries.width),
        room_(round_up(width_, kWidth)),
        // Twice what each step of a sum can lose, for each of its steps and a few more.
        rounding_((ceil_div(width_, kStep) + 16) * 0x1p-23),
        wide_(room_),
        queries_(slots * room_) {}

  // A Euclidean score is the squared distance. The others take the query at unit length, and are
  // -cos, and the negated product less its error.
  std::optional<Ceiling> start(int64_t slot, int64_t query) override {
    const Metric metric = problem_.metric;
    Real* x = queries_ + slot * room_;
    std::fill_n(x, room_, Real{0});
    if (!is_usable(problem_.queries, query, metric)) return std::nullopt;
    if (!read_row(problem_.queries, query, metric != Metric::kEuclidean, wide_))
      return Ceiling{false, 0, 0, 0};  // a zero query, whose products all tie
    for (int64_t i = 0; i < width_; ++i) x[i] = static_cast<Real>(wide_[i]), wide_[i] -= x[i];
    if (metric == Metric::kCosine) return Ceiling{false, 1, 2 * rounding_, -1};
    if (metric == Metric::kEuclidean)
      return Ceiling{true, 1 + rounding_, 2 * std::sqrt(dot(wide_, wide_, width_)), 0};
    const auto [power, inverse] = unit_of(problem_.queries, query);
    return Ceiling{false, power * inverse, 0, 0};
  }

  void score(int64_t slot, int64_t count, int64_t begin, int64_t end, float* scores,
             int64_t ld) override {
    const Points points = problem_.reference;
    const Metric metric = problem_.metric;
    // Fetching the next rows is spread over up to four of the passes over these.
    const int64_t passes = count + (metric != Metric::kEuclidean);
    const int64_t fetching = std::min<int64_t>(passes >= 4 ? 4 : passes >= 2 ? 2 : 1, kMostLines);
    for (int64_t first = begin; first < end; first += kWidth, scores += kWidth) {
      Pass pass{{}, uintptr_t(points.row<T>(first)) + kRowsAhead * points.ld * sizeof(T), 0};
      for (int i = 0; i < kWidth; ++i) pass.rows[i] = points.row<T>(std::min(first + i, end - 1));
      const auto next = [&](int64_t number) -> Pass& {
        pass.lines = number < fetching ? kMostLines / fetching : 0;
        return pass;
      };
      const Real* x = queries_ + slot * room_;
      if (metric == Metric::kEuclidean) {
        for (int64_t i = 0; i < count; ++i, x += room_)
          store(scores + i * ld, sums<Term::kSquaredOffset>(x, next(i)));
        continue;
      }
      // A row whose squares are out of range is left to the exact stage.
      const Floats squares = sums<Term::kSquare>(x, next(0)), lengths = roots(squares);
      const auto sound = squares < 1e37f && (squares > 1e-30f || metric != Metric::kCosine);
      const Floats factor = metric == Metric::kCosine ? -1 / lengths : broadcast(-1.f);
      const Floats error = metric == Metric::kCosine
                               ? Floats{}
                               : (lengths + 1e-14f) * static_cast<float>(2 * rounding_);
      for (int64_t i = 0; i < count; ++i, x += room_) {
        const Floats score = sums<Term::kProduct>(x, next(i + 1)) * factor - error;
        store(scores + i * ld, sound ? score : broadcast(-kInfinity));
      }
    }
  }

 private:
  using Real = Acc<T>;
  static constexpr int kStep = kLanes<Real>, kRowsAhead = 2 * kWidth;
  static constexpr int64_t kMostLines = ceil_div(kRowsTogether * kStep * sizeof(T), 64);

  struct Pass {
    const T* rows[kWidth];
    uintptr_t ahead;  // the next address to fetch
    int64_t lines;    // how many cache lines each step fetches
  };

  template <Term kTerm>
  NK_INLINE Floats sums(const Real* x, Pass& pass) const {
    Floats partial[kWidth];
    uintptr_t ahead = pass.ahead;
    const int64_t width = width_, whole = width - width % kStep, lines = pass.lines;
#pragma GCC unroll 2
    for (int first = 0; first < kWidth; first += kRowsTogether) {
      Vec<Real> totals[kRowsTogether] = {};
      const auto add = [&](int64_t at, int64_t left) __attribute__((always_inline)) {
        const Vec<Real> own = load(x + at);
#pragma GCC unroll 8
        for (int i = 0; i < kRowsTogether; ++i) {
          Vec<Real> v = load_some(pass.rows[first + i] + at, left);
          if (kTerm == Term::kSquaredOffset) v = own - v;
          totals[i] += v * (kTerm == Term::kProduct ? own : v);
        }
      };
      for (int64_t at = 0; at < whole; at += kStep) {
#pragma GCC unroll 8
        for (int line = 0; line < kMostLines; ++line)
          if (line < lines) __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64 * line));
        ahead += 64 * lines;
        add(at, kStep);
      }
      if (whole < width) add(whole, width - whole);
#pragma GCC unroll 8
      for (int i = 0; i < kRowsTogether; ++i) {
        if constexpr (std::is_same_v<Real, double>)
          partial[first + i] = to_floats({totals[i], Doubles{}});
        else
          partial[first + i] = totals[i];
      }
    }
    pass.ahead = ahead;
    return sum_each(partial);
  }

  const Problem& problem_;
  const int64_t width_, room_;
  const double rounding_;
  Buffer<double> wide_;
  Buffer<Real> queries_;
};

}  // namespace

void scan(const Problem& problem, int workers) {
  const auto make = [&](int64_t slots) {
    return with_float_type(problem.reference.dtype, [&](auto element) -> std::unique_ptr<Scorer> {
      return std::make_unique<Scanner<decltype(element)>>(problem, slots);
    });
  };
  screen(problem, {make, 16, 4096, false, nullptr}, workers);
}

}  // namespace nk::neighbours
