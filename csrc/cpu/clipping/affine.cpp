// Per-sample gradients of a normalisation layer's weight and bias, in one read of x and g.
#include "cpu/clipping/copy.h"
#include "cpu/clipping/kernels.h"
#include "cpu/clipping/memory.h"
#include "cpu/clipping/work.h"

namespace nk {
namespace {

constexpr int64_t kTileElements = 8192, kLongestRow = 1024, kChannelsPerTask = 1024;

// Rows of a tile. Within a row the stride is 1, or 0 for a statistic that the row shares.
template <class T>
struct Rows {
  const T* data;
  int64_t pitch;
  bool shared;

  NK_INLINE Vec<T> at(int64_t row, int64_t i, int64_t lanes) const {
    return shared ? broadcast(data[row * pitch]) : load_some(data + row * pitch + i, lanes);
  }
};

// One of the four [B, T, C] inputs, seen as rows that run along axis `along`.
template <class T>
class Operand {
 public:
  Operand(const View* view, int along, T absent = 0) : absent_(absent) {
    if (!view) return;
    const auto stride = [&](int axis) { return view->shape[axis] == 1 ? 0 : view->stride[axis]; };
    data_ = *view;
    sample_stride_ = stride(0), pitch_ = stride(3 - along), step_ = stride(along);
  }

  // The tile at (row, column), read in place if it can be and else copied to `spare`.
  Rows<T> tile(int64_t sample, int64_t row, int64_t rows, int64_t column, int64_t columns,
               T* spare) const {
    if (!data_.address) return {&absent_, 0, true};
    const Data first = data_ + (sample * sample_stride_ + row * pitch_ + column * step_);
    if (first.holds<T>() && step_ <= 1) return {first.as<T>(), pitch_, step_ == 0};
    copy(spare, first, {{rows, pitch_, columns}, {columns, step_, 1}});
    return {spare, columns, false};
  }

 private:
  Data data_;
  int64_t sample_stride_ = 0, pitch_ = 0, step_ = 0;
  T absent_;
};

template <class T>
struct Tile {
  Rows<T> x, g, mean, rstd;
  int64_t rows, columns;

  NK_INLINE void add(int64_t row, int64_t i, int64_t lanes, Vec<T>& dweight, Vec<T>& dbias) const {
    const Vec<T> gradient = g.at(row, i, lanes);
    dweight += gradient * ((x.at(row, i, lanes) - mean.at(row, i, lanes)) * rstd.at(row, i, lanes));
    dbias += gradient;
  }
};

// Rows are positions.
template <class T>
void sum_down(const Tile<T> tile, T* dweight, T* dbias) {
  constexpr int L = kLanes<T>;
  constexpr int64_t kRowsAtOnce = 4;
  for (int64_t first = 0; first < tile.rows; first += kRowsAtOnce) {
    const int64_t last = std::min(tile.rows, first + kRowsAtOnce);
    const auto visit = [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
      Vec<T> weight{}, bias{};
      for (int64_t row = first; row < last; ++row) tile.add(row, i, lanes, weight, bias);
      store_some(dweight + i, load_some(dweight + i, lanes) + weight, lanes);
      store_some(dbias + i, load_some(dbias + i, lanes) + bias, lanes);
    };
    int64_t i = 0;
    for (; i + L <= tile.columns; i += L) visit(i, L);
    if (i < tile.columns) visit(i, tile.columns - i);
  }
}

// Rows are channels.
template <class T>
void sum_along(const Tile<T> tile, T* dweight, T* dbias) {
  constexpr int L = kLanes<T>;
  const int64_t whole = tile.columns / L * L;
  Vec<T> lane{};
  for (int i = 0; i < L; ++i) lane[i] = i;
  const auto in_tail = lane < static_cast<T>(tile.columns - whole);
  for (int64_t row = 0; row < tile.rows; ++row) {
    Vec<T> weight{}, bias{};
    if (whole < tile.columns) {
      tile.add(row, whole, tile.columns - whole, weight, bias);
      weight = in_tail ? weight : Vec<T>{}, bias = in_tail ? bias : Vec<T>{};
    }
    for (int64_t i = 0; i < whole; i += L) tile.add(row, i, L, weight, bias);
    dweight[row] += sum_lanes(weight), dbias[row] += sum_lanes(bias);
  }
}

template <class T>
void run(const View& x, const View& g, const View* mean, const View* rstd, T* dweight, T* dbias) {
  const int64_t samples = x.shape[0], positions = x.shape[1], channels = x.shape[2];
  std::fill_n(dweight, samples * channels, T{}), std::fill_n(dbias, samples * channels, T{});
  if (is_empty(x)) return;
  const bool planar = positions > 1 && (x.stride[1] < x.stride[2] || channels == 1);
  const int along = planar ? 1 : 2;
  const Operand<T> operands[] = {{&x, along}, {&g, along}, {mean, along, 0}, {rstd, along, 1}};

  const int64_t length = planar ? even_block(positions, kLongestRow, kLanes<T>) : 0;
  const int64_t task_channels = even_block(
      channels, planar ? std::max<int64_t>(16, 4 * kTileElements / length) : kChannelsPerTask,
      kLanes<T>);
  const int64_t tile_positions =
      planar ? length : std::max<int64_t>(16, kTileElements / task_channels);
  const int64_t blocks = ceil_div(channels, task_channels),
                tile_size = tile_positions * task_channels;
  const int workers = workers_for(2.0 * samples * positions * channels);
  parallel_tasks(samples * blocks, workers, [&](int64_t task, int) {
    const int64_t b = task / blocks, c = task % blocks * task_channels;
    const int64_t width = std::min(task_channels, channels - c);
    const Scratch<T> spare(4 * tile_size);
    for (int64_t t = 0; t < positions; t += tile_positions) {
      const int64_t count = std::min(tile_positions, positions - t);
      const int64_t rows = planar ? width : count, columns = planar ? count : width;
      const auto read = [&](int i) {
        return operands[i].tile(b, planar ? c : t, rows, planar ? t : c, columns,
                                spare.get() + i * tile_size);
      };
      (planar ? sum_along<T> : sum_down<T>)({read(0), read(1), read(2), read(3), rows, columns},
                                            dweight + b * channels + c, dbias + b * channels + c);
    }
  });
}

}  // namespace

void affine_sample_grads(const View& x, const View& g, const std::optional<View>& mean,
                         const std::optional<View>& rstd, const View& dweight, const View& dbias) {
  with_accumulator(x.dtype, [&](auto type) {
    using T = decltype(type);
    run(x, g, mean ? &*mean : nullptr, rstd ? &*rstd : nullptr, dweight.as<T>(), dbias.as<T>());
  });
}

}  // namespace nk
