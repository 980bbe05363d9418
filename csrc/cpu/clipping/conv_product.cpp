// A sample's gradient as the product patchesᵀ·g, with the patches read through tables of offsets.
#include "cpu/clipping/convolution.h"
#include "cpu/clipping/gemm.h"
#include "cpu/clipping/squares.h"
#include "cpu/clipping/work.h"

namespace nk {
namespace {

// A task's block of the gradient, which stays in the second cache until its norm is taken.
constexpr int64_t kMostColumns = 256, kBlockElements = 96 << 10;

template <class T>
class ProductGrads {
 public:
  ProductGrads(const Convolution& conv, Data grads)
      : conv_(conv),
        grads_(grads.as<T>()),
        in_place_(reads_in_place(conv)),
        patches_(in_place_ ? conv.patches_in_place() : conv.padded_patches(1)),
        plane_(in_place_ ? conv.x.channel_stride
                         : Block<T>::leading_dimension(conv.padded_pixels())),
        width_(even_block(conv.g.channels, kMostColumns, kLanes<T>)),
        channels_(even_block(conv.x.channels, ceil_div(kBlockElements, width_ * conv.taps()))),
        rows_(Axes{{channels_, plane_, 0}}.add(patches_.taps).offsets()),
        steps_(patches_.positions.offsets()),
        slices_(conv.g_positions().merged(), kDepthBlock),
        down_(ceil_div(conv.x.channels, channels_)),
        across_(ceil_div(conv.g.channels, width_)),
        parts_(conv.groups * down_ * across_) {}

  void run(double* squares) const {
    sum_parts(squares, conv_.samples, parts_, 2 * product_cost(conv_) / (down_ * across_),
              [&](int64_t sample, int64_t part) { return block(sample, part); });
  }

 private:
  static bool reads_in_place(const Convolution& conv) {
    const Axes positions = conv.patches_in_place().positions;
    // Steps that are a multiple of this many bytes crowd into a few of the cache's sets.
    constexpr int64_t kCrowded = 512;
    return conv.x.data.holds<T>() && !conv.pads() &&
           (!positions.count() || positions.end()[-1].from * sizeof(T) % kCrowded);
  }

  // Forms one block of a sample's gradient, and returns its squared norm.
  double block(int64_t sample, int64_t part) const {
    const int64_t group = part / (down_ * across_);
    const int64_t in = part / across_ % down_ * channels_, out = part % across_ * width_;
    const int64_t channels = std::min(channels_, conv_.x.channels - in);
    const int64_t rows = channels * conv_.taps();
    const int64_t columns = std::min(width_, conv_.g.channels - out);

    Data x = conv_.x.at(sample, group, in);
    const Block<T> padded(in_place_ ? 0 : channels, conv_.padded_pixels());
    if (!in_place_) {
      if (conv_.pads()) padded.clear(channels);
      copy(padded.data() + patches_.origin, x,
           Axes{{channels, conv_.x.channel_stride, plane_}}.add(patches_.pixels));
      x = padded.data();
    }

    const Buffer<T> passing(grads_ ? 0 : rows * columns);
    const int64_t ld = grads_ ? conv_.groups * conv_.g.channels : columns;
    const int64_t first_row = (sample * conv_.x.channels + in) * conv_.taps();
    T* result = grads_ ? grads_ + first_row * ld + group * conv_.g.channels + out : passing.get();
    Lookahead lookahead;
    if (sample + 1 < conv_.samples)
      lookahead = {conv_.x_bytes(sample + 1, 0, conv_.groups).share(part, parts_),
                   conv_.g_bytes(sample + 1, 0, conv_.groups).share(part, parts_),
                   inner_steps<T>(rows, columns, conv_.positions())};
    const Block<T> g(slices_.largest(), columns);
    for (int64_t s = 0; s < slices_.count(); ++s) {
      const Box slice = slices_[s];
      g.pack(conv_.g.at(sample, group, out) + slice.from, slice.axes,
             {{columns, conv_.g.channel_stride, 1}});
      multiply<T>({rows, columns, slice.axes.volume(), s > 0, false, &lookahead},
                  {x.as<T>(), rows_.data(), &steps_[slice.first]}, g, result, ld);
    }

    if (ld == columns) return sum_squares(result, rows * columns);
    double squares = 0;
    for (int64_t i = 0; i < rows; ++i) squares += sum_squares(result + i * ld, columns);
    return squares;
  }

  const Convolution& conv_;
  T* grads_;
  bool in_place_;
  Patches patches_;
  int64_t plane_, width_, channels_;
  std::vector<int64_t> rows_, steps_;
  Boxes slices_;
  int64_t down_, across_, parts_;
};

}  // namespace

double product_cost(const Convolution& conv) {
  const double vectors = ceil_div(conv.g.channels, vector_lanes(conv));
  const double rows = conv.x.channels * conv.taps();
  const double per_position = std::max(rows, 4.0) * std::max(vectors, 1.4) + 8 * vectors;
  return conv.positions() * per_position + 6 * rows * vectors +
         0.5 * conv.x.channels * conv.padded_pixels();
}

void product_grads(const Convolution& conv, Data grads, double* squares) {
  with_accumulator(conv.x.data.dtype,
                   [&](auto type) { ProductGrads<decltype(type)>(conv, grads).run(squares); });
}

}  // namespace nk
