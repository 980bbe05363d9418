#include "cpu/clipping/copy.h"

#include <utility>

#include "cpu/clipping/lookahead.h"

namespace nk {
namespace {

constexpr int64_t kRowsAhead = 8;

// Lane i of the result is lane Pattern::lane(i) of a and b laid end to end.
template <class Pattern, class V, size_t... I>
NK_INLINE V shuffle(V a, V b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::lane(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::lane(I)...});
#endif
}

// Interleaves the low or the high halves of each group of G lanes, in runs of R lanes.
template <int L, int G, int R, int kHigh>
struct Zip {
  static constexpr int lane(int i) {
    const int run = i % G / R;
    return run % 2 * L + i / G * G + kHigh * G / 2 + run / 2 * R + i % R;
  }
};

// Transposes squares of G/R runs, among the rows that lie R apart within each G rows.
template <int G, int R, class V, int L>
NK_INLINE void transpose_runs(V (&rows)[L]) {
  constexpr std::make_index_sequence<L> kEach;
#pragma GCC unroll 4
  for (int width = R; width < G; width *= 2) {
    V zipped[L];
#pragma GCC unroll 8
    for (int pair = 0; pair < L / 2; ++pair) {
      const int base = pair / (G / 2) * G, i = pair % (G / 2);
      const int target = base + i / R * 2 * R + i % R;
      const V a = rows[base + i], b = rows[base + i + G / 2];
      zipped[target] = shuffle<Zip<L, G, R, 0>>(a, b, kEach);
      zipped[target + R] = shuffle<Zip<L, G, R, 1>>(a, b, kEach);
    }
#pragma GCC unroll 16
    for (int i = 0; i < L; ++i) rows[i] = zipped[i];
  }
}

// First within 128-bit groups and then among them, as that is how processors shuffle.
template <class V, int L>
NK_INLINE void transpose(V (&rows)[L]) {
  constexpr int kGroup = 16 / sizeof(rows[0][0]);
  transpose_runs<kGroup, 1>(rows);
  transpose_runs<L, kGroup>(rows);
}

template <class To, class V>
NK_INLINE void convert_some(To* to, V v, int64_t count, int64_t stride = 1) {
  if constexpr (std::is_same_v<V, Vec<Acc<To>>>) {
    store_some(to, v, count, stride);
  } else {
    for (int i = 0; i < kLanes<float> && i < count; ++i) to[i * stride] = v[i];
  }
}

template <class To, class From>
void copy_rows(To* to, const From* from, Axis rows, Axis row) {
  constexpr int L = kLanes<Acc<From>>;
  // The processor's prefetcher cannot guess where the next short row starts.
  const int64_t ahead = rows.from * kRowsAhead * sizeof(From);
  for (int64_t r = 0; r < rows.size; ++r, to += rows.to, from += rows.from) {
    int64_t i = 0;
    if (row.from == 1 && row.to == 1) {
      for (; i + L <= row.size; i += L) {
        __builtin_prefetch(reinterpret_cast<const char*>(from + i) + ahead);
        convert_some(to + i, load(from + i), L);
      }
    }
    for (; i < row.size; i += L)
      convert_some(to + i * row.to, load_some(from + i * row.from, row.size - i, row.from),
                   row.size - i, row.to);
  }
}

// `reads` rows of the source become `writes` rows of the target; both are a vector at most.
template <class To, class From>
NK_INLINE void transpose_tile(To* to, int64_t to_ld, int64_t writes, const From* from,
                              int64_t from_ld, int64_t reads, int64_t ahead) {
  constexpr int L = kLanes<Acc<From>>;
  Vec<Acc<From>> tile[L];
#pragma GCC unroll 16
  for (int i = 0; i < L; ++i) {
    fetch_line(reinterpret_cast<const char*>(from) + ahead);
    tile[i] = load_some(from, writes);
    from += i + 1 < reads ? from_ld : 0;
  }
  transpose(tile);
#pragma GCC unroll 16
  for (int i = 0; i < L; ++i, to += to_ld) {
    if (i >= writes) break;
    convert_some(to, tile[i], reads);
  }
}

// The source is consecutive along `read` and the target along `write`.
template <class To, class From>
void copy_transposed(To* to, const From* from, Axis read, Axis write) {
  constexpr int L = kLanes<Acc<From>>;
  // Short runs of many rows are fetched a row of tiles ahead, and otherwise rows are followed.
  const bool follow = write.size <= L || read.size * sizeof(From) > 16 * kCacheLine;
  const int64_t ahead = follow ? 4 * kCacheLine : write.from * L * sizeof(From);
  for (int64_t w = 0; w < write.size; w += L) {
    for (int64_t r = 0; r < read.size; r += L) {
      const auto tile = [&](int64_t reads, int64_t writes) __attribute__((always_inline)) {
        transpose_tile(to + r * read.to + w, read.to, writes, from + w * write.from + r, write.from,
                       reads, ahead);
      };
      if (write.size - w < L)
        tile(write.size - w, std::min<int64_t>(L, read.size - r));
      else if (read.size - r < L)
        tile(L, read.size - r);
      else
        tile(L, L);
    }
  }
}

// A copy as a loop nest around a two-dimensional one.
struct Plan {
  Axes outer;
  Axis second{1, 0, 0}, inner{1, 1, 1};
  bool transposes = false;

  explicit Plan(const Axes& given) {
    const Axes axes = given.sorted(&Axis::to).merged();
    const int last = axes.count() - 1;
    if (last < 0) return;
    inner = axes[last];
    int partner = last - 1;
    for (int i = 0; i < last && inner.to == 1 && inner.from != 1; ++i)
      if (axes[i].from == 1 && !(transposes && axes[i].size < axes[partner].size))
        partner = i, transposes = true;
    for (int i = 0; i < last; ++i) i == partner ? void(second = axes[i]) : void(outer.add(axes[i]));
  }
};

template <class To, class From>
__attribute__((noinline)) void run(To* to, const From* from, const Plan& plan, int level = 0) {
  if (level < plan.outer.count()) {
    const Axis& axis = plan.outer[level];
    for (int64_t i = 0; i < axis.size; ++i)
      run(to + i * axis.to, from + i * axis.from, plan, level + 1);
  } else if (plan.transposes) {
    copy_transposed(to, from, plan.second, plan.inner);
  } else {
    copy_rows(to, from, plan.second, plan.inner);
  }
}

}  // namespace

void copy(Data to, Data from, const Axes& axes) {
  const Plan plan(axes);
  with_float_type(to.dtype, [&](auto target) {
    with_float_type(from.dtype, [&](auto source) {
      using To = decltype(target);
      using From = decltype(source);
      if constexpr (std::is_same_v<To, Acc<From>> || std::is_same_v<From, Acc<To>> ||
                    std::is_same_v<To, double>)
        run(to.as<To>(), from.as<From>(), plan);
      else
        throw std::logic_error("no copy between these dtypes");
    });
  });
}

}  // namespace nk
