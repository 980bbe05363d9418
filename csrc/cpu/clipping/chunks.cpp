#include "cpu/clipping/chunks.h"

#include <cmath>

#include "cpu/buffer.h"
#include "cpu/clipping/squares.h"

namespace nk {
namespace {

constexpr int64_t kSmallestChunk = 2048, kLargestChunk = 16384;
constexpr int64_t kSamplesGathered = 16;

template <class T>
bool underflows(double weight) {
  return weight != 0 && std::abs(weight) < std::numeric_limits<T>::min();
}

// Consecutive elements of several samples.
template <class T>
struct Rows {
  const T* data;
  int64_t ld, count, length;
};

// sums += Σ weights[s]·term(row s), over N rows.
template <int N, class T, class Term>
NK_INLINE void add_rows(const T* data, int64_t ld, int64_t length, const Acc<T>* weights,
                        Acc<T>* sums, Term term) {
  constexpr int L = kLanes<Acc<T>>;
  const auto visit = [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
    auto sum = weights[0] * term(load_some(data + i, lanes));
    for (int s = 1; s < N; ++s) sum += weights[s] * term(load_some(data + s * ld + i, lanes));
    store_some(sums + i, load_some(sums + i, lanes) + sum, lanes);
  };
  int64_t i = 0;
  for (; i + L <= length; i += L) visit(i, L);
  if (i < length) visit(i, length - i);
}

template <class T>
void add_dense(const Rows<T>& rows, const double* weights, void* sums) {
  using A = Acc<T>;
  constexpr int N = 2 * Chunks::kStreams;
  const auto add = [&](auto count, int64_t first, double boost, auto term) {
    A narrow[count];
    for (int s = 0; s < count; ++s) narrow[s] = weights[first + s] * boost;
    add_rows<count>(rows.data + first * rows.ld, rows.ld, rows.length, narrow,
                    static_cast<A*>(sums), term);
    return count();
  };
  const auto same = [](Vec<A> v) { return v; };
  for (int64_t s = 0; s < rows.count;) {
    const double* window = weights + s;
    const int64_t normal =
        std::find_if(window, window + std::min<int64_t>(N, rows.count - s), underflows<A>) - window;
    if (normal == N) {
      s += add(std::integral_constant<int, N>{}, s, 1, same);
    } else if (normal >= N / 2) {
      s += add(std::integral_constant<int, N / 2>{}, s, 1, same);
    } else {
      // The weight of a huge gradient is applied as two factors that are each a normal number.
      const A shrink = normal ? 1 : 0x1p-64;
      s += add(std::integral_constant<int, 1>{}, s, 1 / shrink,
               [=](Vec<A> v) { return v * shrink; });
    }
  }
}

template <class T>
void measure_dense(const Rows<T>& rows, double* squares) {
  constexpr int L = kLanes<Acc<T>>, N = Chunks::kStreams;
  int64_t first = 0;
  for (; first + N <= rows.count; first += N) {
    for (int64_t start = 0; start < rows.length; start += kSquaresStrip) {
      const T* strip = rows.data + first * rows.ld + start;
      const int64_t length = std::min(kSquaresStrip, rows.length - start);
      Vec<Acc<T>> sums[N] = {};
      const auto visit = [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
        for (int s = 0; s < N; ++s) {
          const auto v = load_some(strip + s * rows.ld + i, lanes);
          sums[s] += v * v;
        }
      };
      int64_t i = 0;
      for (; i + L <= length; i += L) visit(i, L);
      if (i < length) visit(i, length - i);
      for (int s = 0; s < N; ++s)
        squares[first + s] += checked_squares(sums[s], strip + s * rows.ld, length);
    }
  }
  for (; first < rows.count; ++first)
    squares[first] += sum_squares(rows.data + first * rows.ld, rows.length);
}

// Calls body(rows, samples before them) until the range is covered, gathering a strided chunk.
template <class Body>
void for_rows(const Chunks& chunks, const Chunk& chunk, SampleRange range, Body&& body) {
  const Data first = chunk.data + range.first * chunk.sample_stride;
  with_float_type(first.dtype, [&](auto type) {
    using T = decltype(type);
    if (chunk.dense)
      return body(Rows<T>{first.as<T>(), chunk.sample_stride, range.count, chunk.count}, 0);
    const Axes axes = chunks.box(chunk).axes;
    const Buffer<Acc<T>> dense(kSamplesGathered * chunk.count);
    for (int64_t s = 0; s < range.count; s += kSamplesGathered) {
      const int64_t count = std::min(kSamplesGathered, range.count - s);
      copy(dense.get(), first + s * chunk.sample_stride,
           Axes{{count, chunk.sample_stride, 0}}.add(axes).packed(&Axis::to));
      body(Rows<Acc<T>>{dense.get(), chunk.count, count, chunk.count}, s);
    }
  });
}

}  // namespace

Chunks::Chunks(const Views& grads, int64_t cuts) : grads_(grads), cuts_(cuts) {
  for (size_t t = 0; t < grads.size(); ++t) {
    if (is_empty(grads[t], 1)) continue;
    const Boxes all = boxes(t);
    const Data data(grads[t]);
    for (int64_t i = 0; i < all.count(); ++i) {
      const Box box = all[i];
      const int64_t count = box.axes.volume();
      chunks_.push_back({t, i, samples() ? data + box.from : data, grads[t].stride[0], count,
                         box.axes.dense(&Axis::from), sums_bytes_});
      all_dense_ &= chunks_.back().dense;
      any_float64_ |= data.holds<double>();
      elements_ += count;
      sums_bytes_ += chunks_.back().sums_bytes();
    }
  }
}

Boxes Chunks::boxes(size_t tensor) const {
  const Axes axes = this->axes(tensor);
  const int64_t largest = axes.dense(&Axis::from) ? kLargestChunk : kSmallestChunk;
  return Boxes(axes, std::clamp(ceil_div(axes.volume(), cuts_), kSmallestChunk, largest));
}

void Chunks::add(const Chunk& chunk, SampleRange range, const double* weights, void* sums) const {
  for_rows(*this, chunk, range, [&](auto rows, int64_t s) { add_dense(rows, weights + s, sums); });
}

void Chunks::measure(const Chunk& chunk, SampleRange range, double* squares) const {
  for_rows(*this, chunk, range, [&](auto rows, int64_t s) { measure_dense(rows, squares + s); });
}

}  // namespace nk
