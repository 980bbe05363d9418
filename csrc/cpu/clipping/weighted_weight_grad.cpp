#include "cpu/clipping/gemm.h"
#include "cpu/clipping/kernels.h"
#include "cpu/clipping/tiling.h"
#include "cpu/clipping/work.h"

namespace nk {
namespace {

constexpr int64_t kMostRows = 512, kMostColumns = 512;

// Multiplies each packed row, one of the positions from `first` on, by its sample's weight.
template <class T>
void weigh(const Block<T>& block, int64_t columns, int64_t first, int64_t count, int64_t positions,
           const View& weights) {
  for (int64_t k = 0, b = first / positions; k < count; ++b) {
    const T weight = element(weights, b);
    for (const int64_t end = std::min(count, (b + 1) * positions - first); k < end; ++k)
      for (T *v = block.row(k), *last = v + columns; v < last; v += kLanes<T>)
        store(v, weight * load(v));
  }
}

template <class T>
void run(const View& a, const View& g, const View& weights, const View& sum) {
  const int64_t positions = a.shape[1], m = a.shape[2], n = g.shape[2];
  // `from` steps through a and `to` through g.
  const Axes depth{{a.shape[0], a.stride[0], g.stride[0]}, {positions, a.stride[1], g.stride[1]}};
  const Boxes slices(depth.merged(), kDepthBlock);
  const int workers = workers_for(depth.volume() * (m + n + m * n / 32.0) + m * n);
  const Tiling tiling(1, m, n, kMostRows, kMostColumns, workers);
  const bool in_place = Data(sum).holds<T>();

  parallel_tasks(tiling.count(), workers, [&](int64_t task, int) {
    const int64_t i = tiling.row(task), j = tiling.column(task);
    const int64_t rows = std::min(tiling.height, m - i), columns = std::min(tiling.width, n - j);
    const Block<T> left(slices.largest(), rows), right(slices.largest(), columns);
    const Transposed<T> transposed(left, slices.largest(), rows);
    const Block<T> wide(in_place ? 0 : rows, columns);
    const Data target = Data(sum) + (i * n + j);
    for (int64_t s = 0; s < slices.count(); ++s) {
      const Box slice = slices[s];
      const int64_t count = slice.axes.volume();
      left.pack(Data(a) + (slice.from + i * a.stride[2]), slice.axes, {{rows, a.stride[2], 1}});
      right.pack(Data(g) + (slice.to + j * g.stride[2]), slice.axes.reversed_roles(),
                 {{columns, g.stride[2], 1}});
      weigh(m < n ? left : right, m < n ? rows : columns, slice.first, count, positions, weights);
      multiply({rows, columns, count, s > 0}, transposed.indexed(), right,
               in_place ? target.as<T>() : wide.data(), in_place ? n : wide.ld());
    }
    if (!in_place) copy(target, wide.data(), {{rows, wide.ld(), n}, {columns, 1, 1}});
  });
}

}  // namespace

void weighted_weight_grad(const View& a, const View& g, const View& weights, const View& sum) {
  if (is_empty(a) || is_empty(g)) return fill_zeros(sum);
  expect_full_write(sum.data, bytes_of(sum));
  with_accumulator(a.dtype, [&](auto type) { run<decltype(type)>(a, g, weights, sum); });
}

}  // namespace nk
