// A search for a few queries, which reads the reference once, as it stands, at the speed of memory.
#include "cpu/neighbours/rows.h"
#include "cpu/neighbours/screen.h"
#include "cpu/neighbours/search.h"

namespace nk::neighbours {
namespace {

// What a pass sums over the features of a query x and a row y: (x - y)², x·y or y².
enum class Term { kNone, kSquaredOffset, kProduct, kSquare };

template <Term kTerm>
using Constant = std::integral_constant<Term, kTerm>;

template <Term kTerm, class V>
NK_INLINE V term(V x, V y) {
  return kTerm == Term::kSquaredOffset ? (x - y) * (x - y) : (kTerm == Term::kSquare ? y : x) * y;
}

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
    const Points& all = problem_.reference;
    const bool is_cached = all.count * all.row_bytes() < 1 << 20 || all.row_bytes() < 64;
    (this->*(is_cached ? &Scanner::score_rows<false> : &Scanner::score_rows<true>))(
        slot, count, all.rows(begin, end), scores, ld);
  }

 private:
  using Real = Acc<T>;
  static constexpr int kStep = kLanes<Real>;

  // With kApart, each lane works through its own stretch of the rows. A core reads several distant
  // streams from memory far faster than one: 26 GB/s against 17 on Zen 3.
  template <bool kApart>
  void score_rows(int64_t slot, int64_t count, const Points points, float* scores,
                  int64_t ld) const {
    const Metric metric = problem_.metric;
    const int64_t steps =
        ceil_div(points.count, kWidth) | kApart;  // odd, to spread over cache sets
    const int64_t bytes = points.row_bytes(), share = round_up(ceil_div(2 * bytes, count), 64);
    for (int64_t step = 0; step < steps; ++step) {
      int64_t places[kWidth];
      const T* rows[kWidth];
      for (int i = 0; i < kWidth; ++i) {
        places[i] = std::min(kApart ? i * steps + step : step * kWidth + i, points.count - 1);
        rows[i] = points.row<T>(places[i]);
      }
      const auto write = [&](int64_t query, Floats values) __attribute__((always_inline)) {
        if (!kApart) return store(scores + query * ld + step * kWidth, values);
        for (int i = 0; i < kWidth; ++i) scores[query * ld + places[i]] = values[i];
      };
      // Memory would be idle during all but the first pass, so each fetches part of the
      // next rows.
      const auto fetch = [&](int64_t pass) __attribute__((always_inline)) {
        if (!kApart || count < 8) return;
        for (int64_t at = pass * share; at < std::min(bytes, (pass + 1) * share); at += 64)
          for (int i = 0; i < kWidth; ++i)
            __builtin_prefetch(
                reinterpret_cast<const void*>(uintptr_t(rows[i]) + points.ld * sizeof(T) + at), 0,
                2);
      };
      const Real* x = queries_ + slot * room_;
      // Takes the queries from `i` on two at a time, so that they share the loads of the rows.
      const auto each_query = [&](auto kind, int64_t i,
                                  auto to_score) __attribute__((always_inline)) {
        constexpr Term kTerm = decltype(kind)::value;
        for (; i + 1 < count; i += 2) {
          fetch(i / 2);
          const auto both = sums<kTerm, kTerm>(x + i * room_, rows);
          write(i, to_score(both[0])), write(i + 1, to_score(both[1]));
        }
        if (i < count) write(i, to_score(sums<kTerm, Term::kNone>(x + i * room_, rows)[0]));
      };
      if (metric == Metric::kEuclidean) {
        each_query(Constant<Term::kSquaredOffset>{}, 0, [](Floats sum) { return sum; });
        continue;
      }
      // The first query's pass also sums the squares, so that one query reads each row once.
      const auto [products, squares] = sums<Term::kProduct, Term::kSquare>(x, rows);
      // A row whose squares are out of range is left to the exact stage.
      const bool is_cosine = metric == Metric::kCosine;
      const auto sound = (squares < 1e37f) & (squares > (is_cosine ? 1e-30f : -1.f));
      const Floats lengths = roots(squares), factor = is_cosine ? -1 / lengths : broadcast(-1.f);
      const Floats error =
          is_cosine ? Floats{} : (lengths + 1e-14f) * static_cast<float>(2 * rounding_);
      const auto to_score = [&](Floats sum) {
        return sound ? sum * factor - error : broadcast(-kInfinity);
      };
      write(0, to_score(products));
      each_query(Constant<Term::kProduct>{}, 1, to_score);
    }
  }

  // Two sums for each of kWidth rows: the first with the query at `x`, and the second with the
  // next.
  template <Term kFirst, Term kSecond>
  NK_INLINE std::array<Floats, 2> sums(const Real* x, const T* const* rows) const {
    constexpr int kTogether = std::min(kWidth, kSecond == Term::kNone ? 8 : kRegisters / 4);
    const Real* next = kFirst == kSecond ? x + room_ : x;
    const int64_t width = width_, whole = width - width % kStep;
    if constexpr (std::is_same_v<T, float>) {
      if (width <= kWidth / 2) {  // such short rows take a lane each
        Floats firsts{}, seconds{};
        for (int64_t at = 0; at < width; ++at) {
          Floats y{};
#pragma GCC unroll 16
          for (int i = 0; i < kWidth; ++i) y[i] = rows[i][at];
          firsts += term<kFirst>(broadcast(x[at]), y),
              seconds += term<kSecond>(broadcast(next[at]), y);
        }
        return {firsts, seconds};
      }
    }
    Floats partial[2][kWidth];
#pragma GCC unroll 4
    for (int row = 0; row < kWidth; row += kTogether) {
      Vec<Real> firsts[kTogether] = {}, seconds[kTogether] = {};
      const auto add = [&](int64_t at, int64_t left) __attribute__((always_inline)) {
        const Vec<Real> one = load(x + at), other = load(next + at);
#pragma GCC unroll 8
        for (int i = 0; i < kTogether; ++i) {
          const Vec<Real> y = load_some(rows[row + i] + at, left);
          firsts[i] += term<kFirst>(one, y), seconds[i] += term<kSecond>(other, y);
        }
      };
      for (int64_t at = 0; at < whole; at += kStep) add(at, kStep);
      if (whole < width) add(whole, width - whole);
#pragma GCC unroll 8
      for (int i = 0; i < kTogether; ++i)
        partial[0][row + i] = narrow(firsts[i]), partial[1][row + i] = narrow(seconds[i]);
    }
    return {sum_each(partial[0]), sum_each(partial[1])};
  }

  static NK_INLINE Floats narrow(Floats v) { return v; }
  static NK_INLINE Floats narrow(Doubles v) { return to_floats({v, Doubles{}}); }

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
