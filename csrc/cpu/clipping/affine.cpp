// Per-sample gradients of a normalisation layer's weight and bias, in one read of x and g.
#include "cpu/clipping/block.h"
#include "cpu/clipping/kernels.h"
#include "cpu/clipping/work.h"

namespace nk {
namespace {

// A tile's rows run along whichever of positions and channels is consecutive in x.
constexpr int64_t kTileElements = 16384, kLongestRow = 1024, kFewestRows = 16;

template <class T>
struct Rows {
  const T* data;
  int64_t ld;
};

// One of the four [B, T, C] inputs, seen as rows that run along axis `along`.
template <class T>
class Operand {
 public:
  Operand(const View& view, int along) : data_(view) {
    const auto stride = [&](int axis) { return view.shape[axis] == 1 ? 0 : view.stride[axis]; };
    sample_stride_ = stride(0), ld_ = stride(3 - along), step_ = stride(along);
  }

  bool same_along_rows() const { return step_ == 0; }

  // The tile at (row, column), copied to `spare` unless its rows have the wanted step.
  Rows<T> tile(int64_t sample, int64_t row, int64_t rows, int64_t column, int64_t columns,
               int64_t wanted_step, T* spare) const {
    const Data first = data_ + (sample * sample_stride_ + row * ld_ + column * step_);
    if (first.holds<T>() && step_ == wanted_step) return {first.as<T>(), ld_};
    copy(spare, first, {{rows, ld_, columns}, {columns, step_, 1}});
    return {spare, columns};
  }

 private:
  Data data_;
  int64_t sample_stride_, ld_, step_;
};

// With kShared, each row has one mean and one rstd.
template <class T, bool kShared>
struct Tile {
  static constexpr int L = kLanes<T>;
  Rows<T> x, g, mean, rstd;
  int64_t rows, columns;

  NK_INLINE void add(int64_t row, int64_t i, int64_t lanes, Vec<T>& dweight, Vec<T>& dbias) const {
    const auto values = [&](Rows<T> of) { return load_some(of.data + row * of.ld + i, lanes); };
    const auto statistic = [&](Rows<T> of) {
      return kShared ? broadcast(of.data[row * of.ld]) : values(of);
    };
    const Vec<T> gradient = values(g);
    dweight += gradient * ((values(x) - statistic(mean)) * statistic(rstd));
    dbias += gradient;
  }

  // Rows are positions. The sums have room for whole vectors.
  void sum_down(T* __restrict dweight, T* __restrict dbias) const {
    constexpr int64_t kRowsAtOnce = 4;
    for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
      const int64_t count = std::min(rows - first, kRowsAtOnce);
      const auto visit = [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
        Vec<T> weight{}, bias{};
        for (int64_t row = 0; row < count; ++row) add(first + row, i, lanes, weight, bias);
        store(dweight + i, load(dweight + i) + weight);
        store(dbias + i, load(dbias + i) + bias);
      };
      int64_t i = 0;
      for (; i + L <= columns; i += L) visit(i, L);
      if (i < columns) visit(i, columns - i);
    }
  }

  // Rows are channels.
  void sum_along(T* __restrict dweight, T* __restrict dbias) const {
    const int64_t whole = columns / L * L;
    Vec<T> lane{};
    for (int i = 0; i < L; ++i) lane[i] = i;
    const auto in_tail = lane < static_cast<T>(columns - whole);
    for (int64_t row = 0; row < rows; ++row) {
      Vec<T> weight{}, bias{};
      for (int64_t i = 0; i < whole; i += L) add(row, i, L, weight, bias);
      if (whole < columns) {
        Vec<T> tail{};  // beyond the row, (0 − mean)·rstd may overflow
        add(row, whole, columns - whole, tail, bias);
        weight += in_tail ? tail : Vec<T>{};
      }
      dweight[row] += sum_lanes(weight), dbias[row] += sum_lanes(bias);
    }
  }
};

template <class T>
void run(const View& x, const View& g, const View& mean, const View& rstd, T* dweight, T* dbias) {
  const int64_t samples = x.shape[0], positions = x.shape[1], channels = x.shape[2];
  const bool planar = positions > 1 && (x.stride[1] < x.stride[2] || channels == 1);
  const int along = planar ? 1 : 2;
  const Operand<T> operands[] = {{x, along}, {g, along}, {mean, along}, {rstd, along}};
  const bool shared = operands[2].same_along_rows() && operands[3].same_along_rows();
  const int64_t length = even_block(x.shape[along], kLongestRow, kLanes<T>);
  const int64_t height =
      std::min(x.shape[3 - along], std::max(kFewestRows, kTileElements / length));
  const int64_t span = planar ? height : length, stretch = planar ? length : height;
  const int64_t spans = ceil_div(channels, span);

  parallel_tasks(
      samples * spans, workers_for(2.0 * samples * positions * channels), [&](int64_t task, int) {
        const int64_t b = task / spans, c = task % spans * span,
                      width = std::min(span, channels - c);
        const Block<T> spare(4, height * length), sums(2, span);
        sums.clear(2);
        for (int64_t t = 0; t < positions; t += stretch) {
          const int64_t count = std::min(stretch, positions - t);
          const int64_t rows = planar ? width : count, columns = planar ? count : width;
          const auto read = [&](int i, int64_t step) {
            return operands[i].tile(b, planar ? c : t, rows, planar ? t : c, columns, step,
                                    spare.row(i));
          };
          const auto sum = [&](const auto& tile) {
            planar ? tile.sum_along(sums.row(0), sums.row(1))
                   : tile.sum_down(sums.row(0), sums.row(1));
          };
          if (shared)
            sum(Tile<T, true>{read(0, 1), read(1, 1), read(2, 0), read(3, 0), rows, columns});
          else
            sum(Tile<T, false>{read(0, 1), read(1, 1), read(2, 1), read(3, 1), rows, columns});
        }
        std::copy_n(sums.row(0), width, dweight + b * channels + c);
        std::copy_n(sums.row(1), width, dbias + b * channels + c);
      });
}

}  // namespace

void affine_sample_grads(const View& x, const View& g, const std::optional<View>& mean,
                         const std::optional<View>& rstd, const View& dweight, const View& dbias) {
  with_accumulator(x.dtype, [&](auto type) {
    using T = decltype(type);
    if (is_empty(x)) return fill_zeros(dweight), fill_zeros(dbias);
    T zero = 0, one = 1;
    const auto constant = [&](T* value) {
      return View{value, dweight.dtype, {1, 1, 1}, {0, 0, 0}};
    };
    run(x, g, mean ? *mean : constant(&zero), rstd ? *rstd : constant(&one), dweight.as<T>(),
        dbias.as<T>());
  });
}

}  // namespace nk
