#include "cpu/clipping/pieces.h"

#include <cmath>

#include "cpu/clipping/memory.h"
#include "cpu/clipping/squares.h"

namespace nk {
namespace {

constexpr int64_t kSmallestPiece = 2048, kLargestPiece = 16384, kPiecesWanted = 8;
constexpr int64_t kSamplesGathered = 16;

template <class T>
bool underflows(double weight) {
  return weight != 0 && std::abs(weight) < std::numeric_limits<T>::min();
}

// Takes kAdd samples from `add` and kMeasure from `measure`.
template <int kAdd, int kMeasure, class T>
void step(const T* data, int64_t stride, int64_t count, Addition& add, Measurement& measure) {
  using A = Acc<T>;
  constexpr int L = kLanes<A>;
  const T* added = data + add.first * stride;
  const T* measured = data + measure.first * stride;
  A* sums = static_cast<A*>(add.sums);
  A weights[kAdd + 1];
  for (int s = 0; s < kAdd; ++s) weights[s] = add.weights[s];
  // The weight of a huge gradient is applied as two factors that are each a normal number.
  A shrink = 1;
  if (kAdd == 1 && underflows<A>(add.weights[0]))
    shrink = 0x1p-64, weights[0] = add.weights[0] * 0x1p64;

  for (int64_t start = 0; start < count; start += kSquaresStrip) {
    const int64_t end = std::min(count, start + kSquaresStrip);
    Vec<A> squares[kMeasure + 1] = {};
    const auto visit = [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
      if constexpr (kAdd > 0) {
        Vec<A> sum = load_some(added + i, lanes);
        if (kAdd == 1) sum *= shrink;
        sum *= weights[0];
        for (int s = 1; s < kAdd; ++s) sum += weights[s] * load_some(added + s * stride + i, lanes);
        store_some(sums + i, load_some(sums + i, lanes) + sum, lanes);
      }
      for (int s = 0; s < kMeasure; ++s) {
        const auto v = load_some(measured + s * stride + i, lanes);
        squares[s] += v * v;
      }
    };
    int64_t i = start;
    for (; i + L <= end; i += L) visit(i, L);
    if (i < end) visit(i, end - i);
    for (int s = 0; s < kMeasure; ++s)
      measure.squares[s] += checked_squares(squares[s], measured + s * stride + start, end - start);
  }
  add.first += kAdd, add.count -= kAdd, add.weights += kAdd;
  measure.first += kMeasure, measure.count -= kMeasure, measure.squares += kMeasure;
}

template <class T>
void sweep_dense(const T* data, int64_t stride, int64_t count, Addition add, Measurement measure) {
  constexpr int N = Pieces::kStreams;
  while (add.count > 0) {
    if (add.count >= N && std::none_of(add.weights, add.weights + N, underflows<Acc<T>>))
      measure.count >= N ? step<N, N>(data, stride, count, add, measure)
                         : step<N, 0>(data, stride, count, add, measure);
    else
      measure.count > 0 ? step<1, 1>(data, stride, count, add, measure)
                        : step<1, 0>(data, stride, count, add, measure);
  }
  while (measure.count >= N) step<0, N>(data, stride, count, add, measure);
  for (int64_t s = 0; s < measure.count; ++s)
    measure.squares[s] += sum_squares(data + (measure.first + s) * stride, count);
}

template <class A>
void sweep_strided(const Piece& piece, const Axes& axes, Addition add, Measurement measure) {
  const Scratch<A> dense(kSamplesGathered * piece.count);
  const auto gather = [&](int64_t first, int64_t count) {
    count = std::min(count, kSamplesGathered);
    copy(dense.get(), piece.data + first * piece.sample_stride,
         Axes{{count, piece.sample_stride, 0}}.add(axes).packed(&Axis::to));
    return count;
  };
  for (int64_t s = 0; s < add.count; s += kSamplesGathered)
    sweep_dense(dense.get(), piece.count, piece.count,
                {0, gather(add.first + s, add.count - s), add.weights + s, add.sums}, {});
  for (int64_t s = 0; s < measure.count; s += kSamplesGathered)
    sweep_dense(dense.get(), piece.count, piece.count, {},
                {0, gather(measure.first + s, measure.count - s), measure.squares + s});
}

}  // namespace

Pieces::Pieces(const Views& grads) : grads_(grads) {
  for (size_t t = 0; t < grads.size(); ++t) {
    if (is_empty(grads[t], 1)) continue;
    const Boxes all = boxes(t);
    const Data data(grads[t]);
    for (int64_t i = 0; i < all.count(); ++i) {
      const Box box = all[i];
      const int64_t count = box.axes.volume();
      pieces_.push_back({t, i, samples() ? data + box.from : data, grads[t].stride[0], count,
                         box.axes.dense(&Axis::from), sums_bytes_});
      elements_ += count;
      sums_bytes_ += pieces_.back().sums_bytes();
    }
  }
}

Boxes Pieces::boxes(size_t tensor) const {
  const Axes axes = this->axes(tensor);
  const int64_t largest = axes.dense(&Axis::from) ? kLargestPiece : kSmallestPiece;
  return Boxes(axes, std::clamp(axes.volume() / kPiecesWanted, kSmallestPiece, largest));
}

void Pieces::sweep(const Piece& piece, Addition add, Measurement measure) const {
  with_float_type(piece.data.dtype, [&](auto type) {
    using T = decltype(type);
    if (piece.dense)
      sweep_dense(piece.data.as<T>(), piece.sample_stride, piece.count, add, measure);
    else
      sweep_strided<Acc<T>>(piece, box(piece).axes, add, measure);
  });
}

}  // namespace nk
