// Norms from the Gram matrices of the patches and of the output gradient, over pairs of positions.
#include <cmath>

#include "cpu/clipping/convolution.h"
#include "cpu/clipping/gemm.h"
#include "cpu/clipping/work.h"

namespace nk {
namespace {

constexpr int64_t kPositionBlock = 256;
constexpr int64_t kMostShiftedPixels = 1024;

// ⟨X, G⟩ of two Gram matrices, with what it takes to judge its rounding.
struct Inner {
  double value = 0, diagonal = 0, traces = 0;

  Inner operator+(const Inner& other) const {
    return {value + other.value, diagonal + other.diagonal, traces + other.traces};
  }

  // The rounding error is a few units in the last place of the diagonal's share, unless entries
  // left float32's range. So this holds the relative error to a few times 1e-5.
  bool float32_sufficed() const {
    return std::isfinite(value + traces) && value > diagonal / 64 && value > 1e-30 * (1 + traces);
  }
};

// A matrix whose columns are positions. `columns.to` places them among `width` packed ones.
struct Factor {
  Data data;
  Axes depth, columns;
  int64_t width;

  Factor(Data data, const Axes& depth, const Axes& columns, int64_t width)
      : data(data), depth(depth), columns(columns), width(width) {}
  Factor(Data data, const Axes& depth, const Box& box)
      : Factor(data + box.from, depth, box.axes.packed(&Axis::to), box.axes.volume()) {}
};

// leftᵀ·right, or its lower triangle if they are one object.
template <class T>
void gram(const Factor& left, const Factor& right, T* result, int64_t ld) {
  const bool same = &left == &right;
  const Boxes slices(left.depth, kDepthBlock);
  const Block<T> a(slices.largest(), left.width), b(same ? 0 : slices.largest(), right.width);
  const Transposed<T> transposed(a, slices.largest(), left.width);
  for (int64_t s = 0; s < slices.count(); ++s) {
    const Box slice = slices[s];
    a.pack(left.data + slice.from, slice.axes, left.columns, left.width);
    if (!same) b.pack(right.data + slice.from, slice.axes, right.columns, right.width);
    multiply({left.width, right.width, slice.axes.volume(), s > 0, same}, transposed.indexed(),
             same ? a : b, result, ld);
  }
}

// The share of a block and of its mirror image, or of a diagonal block from its lower triangle.
template <class T>
Inner inner(const Block<T>& x, const Block<T>& g, int64_t rows, int64_t columns, bool lower) {
  Inner result;
  for (int64_t i = 0; i < rows; ++i) {
    const T *x_row = x.row(i), *g_row = g.row(i);
    const int64_t count = lower ? i : columns;
    Vec<T> sum{};
    for (int64_t j = 0; j < count; j += kLanes<T>)
      sum += load_some(x_row + j, count - j) * load_some(g_row + j, count - j);
    result.value += 2.0 * sum_lanes(sum);
    if (lower) {
      result.diagonal += double{x_row[i]} * g_row[i];
      result.traces += double{x_row[i]} + g_row[i];
    }
  }
  result.value += result.diagonal;
  return result;
}

// Gathers the patches, a block of positions at a time. A part is a pair of blocks.
template <class T>
class PatchGram {
 public:
  explicit PatchGram(const Convolution& conv)
      : conv_(conv),
        patches_(conv.pads() ? conv.padded_patches(conv.x.channels) : conv.patches_in_place()),
        x_blocks_(patches_.positions, kPositionBlock),
        g_blocks_(conv.g_positions(), kPositionBlock) {}

  int64_t parts() const { return x_blocks_.count() * (x_blocks_.count() + 1) / 2; }

  Inner part(int64_t sample, int64_t group, int64_t index) const {
    int64_t i = 0, j = index;
    while (j > i) j -= ++i;

    Data x = conv_.x.at(sample, group);
    Axis channels{conv_.x.channels, conv_.x.channel_stride, 1};
    const int64_t padded_count = conv_.pads() ? conv_.padded_pixels() * channels.size : 0;
    const Buffer<T> padded(padded_count);
    if (conv_.pads()) {
      std::fill_n(padded.get(), padded_count, T{});
      copy(padded.get() + patches_.origin, x, Axes(patches_.pixels).add(channels));
      x = padded.get(), channels.from = 1;
    }

    const int64_t rows = x_blocks_[i].axes.volume(), columns = x_blocks_[j].axes.volume();
    const Block<T> x_gram(rows, columns), g_gram(rows, columns);
    const auto fill = [&](const Block<T>& result, Data data, const Axes& depth,
                          const Boxes& blocks) {
      const Factor left(data, depth, blocks[i]), right(data, depth, blocks[j]);
      gram(left, i == j ? left : right, result.data(), result.ld());
    };
    fill(x_gram, x, Axes(patches_.taps).add(channels).sorted(&Axis::from), x_blocks_);
    fill(g_gram, conv_.g.at(sample, group), {{conv_.g.channels, conv_.g.channel_stride, 0}},
         g_blocks_);
    return inner(x_gram, g_gram, rows, columns, i == j);
  }

 private:
  const Convolution& conv_;
  Patches patches_;
  Boxes x_blocks_, g_blocks_;
};

// The patches' Gram matrix is a sum of copies of the pixels' one, each shifted along the diagonal
// by a tap. Positions are laid on the grid of pixels, so that a tap is one shift of the flat index.
template <class T>
class ShiftedGram {
 public:
  static bool fits(const Convolution& conv) {
    return conv.pixels() <= kMostShiftedPixels &&
           std::all_of(conv.axes.begin(), conv.axes.end(), [](const SpatialAxis& axis) {
             return (axis.output - 1) * axis.stride < axis.input;
           });
  }

  explicit ShiftedGram(const Convolution& conv)
      : conv_(conv), size_(conv.pixels()), mask_ld_(round_up(size_, L)) {
    int64_t unit = size_;
    for (const SpatialAxis& axis : conv.axes) {
      unit /= axis.input;
      pixels_.add({axis.input, axis.x_stride, unit});
      positions_.add({axis.output, axis.g_stride, unit * axis.stride});
    }
    masks_.resize(conv.taps() * mask_ld_);
    for (int64_t tap = 0; tap < conv.taps(); ++tap) add_tap(tap);
  }

  int64_t parts() const { return 1; }

  Inner part(int64_t sample, int64_t group, int64_t) const {
    // A shifted row may start before the matrix or end after it, in lanes that its mask drops.
    const Block<T> margined(size_ + 2, size_), x_gram(size_, size_);
    const Factor x(conv_.x.at(sample, group), {{conv_.x.channels, conv_.x.channel_stride, 0}},
                   pixels_, size_);
    gram(x, x, margined.row(1), margined.ld());
    sum_shifts(margined.row(1), x_gram);
    const Factor g(conv_.g.at(sample, group), {{conv_.g.channels, conv_.g.channel_stride, 0}},
                   positions_, size_);
    gram(g, g, margined.data(), margined.ld());
    return inner(x_gram, margined, size_, size_, true);
  }

 private:
  static constexpr int L = kLanes<T>;
  using Mask = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

  // Notes the tap's shift, and marks the places from which it stays inside the image.
  void add_tap(int64_t tap) {
    Mask* mask = &masks_[tap * mask_ld_];
    std::fill_n(mask, size_, -1);
    int64_t shift = 0, unit = 1;
    for (auto axis = conv_.axes.rbegin(); axis != conv_.axes.rend(); unit *= axis++->input) {
      const int64_t moved = tap % axis->kernel * axis->dilation - axis->padding;
      tap /= axis->kernel;
      shift += moved * unit;
      for (int64_t p = 0; p < size_; ++p) {
        const int64_t target = p / unit % axis->input + moved;
        if (target < 0 || target >= axis->input) mask[p] = 0;
      }
    }
    shifts_.push_back(shift);
  }

  void sum_shifts(const T* pixel_gram, const Block<T>& result) const {
    for (int64_t p = 0; p < size_; ++p) {
      T* row = result.row(p);
      for (int64_t q = 0; q <= p; q += L) store(row + q, Vec<T>{});
      for (size_t tap = 0; tap < shifts_.size(); ++tap) {
        const Mask* mask = &masks_[tap * mask_ld_];
        if (!mask[p]) continue;
        const T* shifted = pixel_gram + (p + shifts_[tap]) * result.ld() + shifts_[tap];
        for (int64_t q = 0; q <= p; q += L) {
          const auto kept = load_as<Vec<Mask>>(shifted + q) & load_as<Vec<Mask>>(mask + q);
          store(row + q, load(row + q) + Vec<T>(kept));
        }
      }
    }
  }

  const Convolution& conv_;
  int64_t size_, mask_ld_;
  Axes pixels_, positions_;
  std::vector<Mask> masks_;
  std::vector<int64_t> shifts_;
};

// Of the Gram matrix of `size` positions, for each unit of depth.
double triangle_cost(const Convolution& conv, double size) {
  const int lanes = vector_lanes(conv);
  return size * std::max(1.4, (size + lanes + kTileRows) / 2 / lanes) + 0.5 * (size + lanes);
}

double patch_cost(const Convolution& conv) {
  const double depth = 1.0 * conv.x.channels * conv.taps() + conv.g.channels;
  return (depth + 16) * triangle_cost(conv, conv.positions()) + 2000;
}

double shifted_cost(const Convolution& conv) {
  if (conv.taps() == 1 || !ShiftedGram<float>::fits(conv)) return INFINITY;
  const double depth = conv.x.channels + conv.g.channels + 5.0 * conv.taps();
  return (depth + 16) * triangle_cost(conv, conv.pixels()) + 2000;
}

// Writes the squares of `samples`, and returns those for which float32 is not enough.
template <class Method>
Sizes measure(const Convolution& conv, const Sizes& samples, double* squares) {
  const Method method(conv);
  std::vector<Inner> inners(samples.size());
  sum_parts(inners.data(), samples.size(), conv.groups * method.parts(),
            2 * gram_cost(conv) / method.parts(), [&](int64_t i, int64_t part) {
              return method.part(samples[i], part / method.parts(), part % method.parts());
            });
  Sizes doubtful;
  for (size_t i = 0; i < samples.size(); ++i) {
    squares[samples[i]] = std::abs(inners[i].value);
    if (!inners[i].float32_sufficed()) doubtful.push_back(samples[i]);
  }
  return doubtful;
}

template <template <class> class Method>
void run(const Convolution& conv, double* squares) {
  Sizes samples(conv.samples);
  std::iota(samples.begin(), samples.end(), 0);
  if (!conv.x.data.holds<double>()) samples = measure<Method<float>>(conv, samples, squares);
  if (!samples.empty()) measure<Method<double>>(conv, samples, squares);
}

}  // namespace

double gram_cost(const Convolution& conv) { return std::min(patch_cost(conv), shifted_cost(conv)); }

void gram_squares(const Convolution& conv, double* squares) {
  (shifted_cost(conv) < patch_cost(conv) ? run<ShiftedGram> : run<PatchGram>)(conv, squares);
}

}  // namespace nk
