// Positions that share an id share a row of the table's gradient, so they are summed first.
#include "cpu/buffer.h"
#include "cpu/clipping/copy.h"
#include "cpu/clipping/kernels.h"
#include "cpu/clipping/squares.h"
#include "cpu/clipping/work.h"

namespace nk {
namespace {

template <class T>
double sample_square(const View& ids, const View& g, int64_t padding_idx, int64_t sample) {
  const int64_t width = g.shape[2], step = g.stride[2];
  std::vector<std::pair<int64_t, int64_t>> uses;  // id, position
  uses.reserve(ids.shape[1]);
  for (int64_t t = 0; t < ids.shape[1]; ++t) {
    const int64_t id = ids.as<int64_t>()[sample * ids.stride[0] + t * ids.stride[1]];
    if (padding_idx == -1 || id != padding_idx) uses.emplace_back(id, t);
  }
  std::sort(uses.begin(), uses.end());

  constexpr int L = kLanes<Acc<T>>;
  const Buffer<Acc<T>> scratch(round_up(width, L));
  Acc<T>* sum = scratch.get();
  double square = 0;
  for (size_t u = 0; u < uses.size(); ++u) {
    const T* row = g.as<T>() + sample * g.stride[0] + uses[u].second * g.stride[1];
    const bool repeats = u > 0 && uses[u - 1].first == uses[u].first;
    for (int64_t i = 0; i < width; i += L) {
      const auto v = load_some(row + i * step, width - i, step);
      store(sum + i, repeats ? load(sum + i) + v : v);
    }
    if (u + 1 == uses.size() || uses[u + 1].first != uses[u].first)
      square += sum_squares(sum, width);
  }
  return square;
}

}  // namespace

void embedding_squared_norms(const View& ids, const View& g, int64_t padding_idx,
                             const View& squares) {
  with_float_type(g.dtype, [&](auto type) {
    sum_parts(squares.as<double>(), g.shape[0], is_empty(g) ? 0 : 1,
              g.shape[1] * (g.shape[2] + 64.0), [&](int64_t sample, int64_t) {
                return sample_square<decltype(type)>(ids, g, padding_idx, sample);
              });
  });
}

}  // namespace nk
