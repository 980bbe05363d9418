// The weighted sum of the samples' gradients as one product, which skips the padding: on the small
// images of deep layers, a third of a kernel's taps or more fall on it.
#include "cpu/clipping/convolution.h"
#include "cpu/clipping/gemm.h"
#include "cpu/clipping/tiling.h"
#include "cpu/clipping/work.h"

namespace nk {
namespace {

constexpr int64_t kPositionsAtOnce = 256;
constexpr int64_t kBlockElements = 96 << 10;  // of a task's share of the result

// What one product sums over: pairs of a pixel and a position, among those of the packed samples.
struct Pairs {
  std::vector<int64_t> pixels, positions;
};

// The pairs that a tap joins, sample by sample.
Pairs pairs_of(const Convolution& conv, int64_t tap, int64_t samples) {
  Pairs pairs;
  for (int64_t s = 0; s < samples; ++s) pairs.pixels.push_back(s), pairs.positions.push_back(s);
  int64_t taps_inside = conv.taps();
  for (const SpatialAxis& axis : conv.axes) {
    taps_inside /= axis.kernel;
    const int64_t moved = tap / taps_inside % axis.kernel * axis.dilation - axis.padding;
    Pairs finer;
    for (size_t i = 0; i < pairs.pixels.size(); ++i) {
      for (int64_t p = 0, q = moved; p < axis.output && q < axis.input; ++p, q += axis.stride) {
        if (q < 0) continue;
        finer.pixels.push_back(pairs.pixels[i] * axis.input + q);
        finer.positions.push_back(pairs.positions[i] * axis.output + p);
      }
    }
    pairs = std::move(finer);
  }
  return pairs;
}

template <class T>
class WeightedGrad {
 public:
  WeightedGrad(const Convolution& conv, const View& weights, int workers)
      : conv_(conv),
        weights_(weights),
        batch_(even_block(conv.samples, ceil_div(kPositionsAtOnce, conv.positions()))),
        tiling_(conv.groups, conv.x.channels, conv.g.channels,
                ceil_div(kBlockElements, most_columns() * conv.taps()), most_columns(), workers) {
    // With padding each tap has its own pairs. Without, the first's serve all, as shifted rows.
    Axes rows{{tiling_.height, Block<T>::leading_dimension(batch_ * conv.pixels()), 0}};
    if (!conv.pads()) rows.add(conv.padded_patches(1).taps);
    rows_ = rows.offsets();
    for (int64_t tap = 0; tap < (conv.pads() ? conv.taps() : 1); ++tap)
      products_.push_back(pairs_of(conv, tap, batch_));
  }

  int64_t tasks() const { return conv_.groups * tiling_.count(); }

  void run(int64_t task, Data result) const {
    const int64_t group = task / tiling_.count(), in = tiling_.row(task),
                  out = tiling_.column(task);
    const int64_t channels = std::min(tiling_.height, conv_.x.channels - in);
    const int64_t columns = std::min(tiling_.width, conv_.g.channels - out);
    const int64_t rows = channels * conv_.taps(), products = products_.size();
    const Block<T> x(channels, batch_ * conv_.pixels()), g(batch_ * conv_.positions(), columns);
    const Block<T> chosen(kDepthBlock, columns), sums(rows, columns);
    sums.clear(rows);
    for (int64_t first = 0; first < conv_.samples; first += batch_) {
      const int64_t samples = std::min(batch_, conv_.samples - first);
      x.pack(conv_.x.at(first, group, in), {{channels, conv_.x.channel_stride, 0}},
             Axes{{samples, conv_.x.sample_stride, 0}}.add(conv_.patches_in_place().pixels));
      g.pack(conv_.g.at(first, group, out),
             Axes{{samples, conv_.g.sample_stride, 0}}.add(conv_.g_positions()),
             {{columns, conv_.g.channel_stride, 1}});
      for (int64_t tap = 0; tap < products; ++tap) {
        const Pairs& pairs = products_[tap];
        const int64_t count = pairs.pixels.size() / batch_ * samples;
        for (int64_t k = 0, depth; k < count; k += depth) {
          depth = even_block(count - k, kDepthBlock);
          choose(g, first, &pairs.positions[k], depth, columns, chosen);
          multiply<T>({rows / products, columns, depth, true},
                      {x.data(), rows_.data(), &pairs.pixels[k]}, chosen, sums.row(tap),
                      products * sums.ld());
        }
      }
    }
    const int64_t filter = conv_.x.channels * conv_.taps();
    copy(result + ((group * conv_.g.channels + out) * filter + in * conv_.taps()), sums.data(),
         {{columns, 1, filter}, {rows, sums.ld(), 1}});
  }

 private:
  int64_t most_columns() const { return conv_.taps() > 1 ? 128 : 256; }

  // Copies the named rows of g, each times its sample's weight.
  void choose(const Block<T>& g, int64_t first_sample, const int64_t* positions, int64_t count,
              int64_t columns, const Block<T>& chosen) const {
    const int64_t per_sample = conv_.positions();
    int64_t sample_end = 0;
    T weight = 0;
    for (int64_t k = 0; k < count; ++k) {
      if (positions[k] >= sample_end) {
        const int64_t sample = positions[k] / per_sample;
        weight = element(weights_, first_sample + sample), sample_end = (sample + 1) * per_sample;
      }
      const T* from = g.row(positions[k]);
      T* to = chosen.row(k);
      for (int64_t j = 0; j < columns; j += kLanes<T>) store(to + j, weight * load(from + j));
    }
  }

  const Convolution& conv_;
  const View& weights_;
  int64_t batch_;
  Tiling tiling_;
  std::vector<int64_t> rows_;
  std::vector<Pairs> products_;
};

}  // namespace

void weighted_grad(const Convolution& conv, const View& weights, Data result) {
  const int workers = workers_for(2 * product_cost(conv) * conv.groups * conv.samples);
  with_accumulator(result.dtype, [&](auto type) {
    const WeightedGrad<decltype(type)> grad(conv, weights, workers);
    parallel_tasks(grad.tasks(), workers, [&](int64_t task, int) { grad.run(task, result); });
  });
}

}  // namespace nk
