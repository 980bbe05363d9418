// Chooses a method for each layer. A linear layer is a convolution with one tap.
#include "cpu/clipping/convolution.h"

#include <cmath>

#include "cpu/buffer.h"

namespace nk {
namespace {

constexpr double kMostPaddedPixels = 0x1p32;

Convolution describe(const View& x, const View& g, const Sizes& kernel_size, const Sizes& stride,
                     const Sizes& padding, const Sizes& dilation, int64_t groups) {
  Convolution conv{{x, x.shape[1] / groups, x.stride[0], x.stride[1]},
                   {g, g.shape[1] / groups, g.stride[0], g.stride[1]},
                   x.shape[0],
                   groups,
                   {}};
  double padded_pixels = 1;
  for (size_t i = 0; i < kernel_size.size(); ++i) {
    SpatialAxis& axis = conv.axes[3 - kernel_size.size() + i];
    axis = {x.shape[i + 2], g.shape[i + 2], kernel_size[i],  stride[i],
            padding[i],     dilation[i],    x.stride[i + 2], g.stride[i + 2]};
    padded_pixels *= axis.padded();
  }
  if (padded_pixels > kMostPaddedPixels)
    throw std::length_error("x has over 2**32 positions a channel, with its padding");
  return conv;
}

Patches patches_with(const Convolution& conv, const std::array<int64_t, 3>& pixel_strides) {
  Patches patches;
  for (int i = 0; i < 3; ++i) {
    const SpatialAxis& axis = conv.axes[i];
    patches.taps.add({axis.kernel, axis.dilation * pixel_strides[i], 0});
    patches.positions.add({axis.output, axis.stride * pixel_strides[i], 0});
    patches.pixels.add({axis.input, axis.x_stride, pixel_strides[i]});
    patches.origin += axis.padding * pixel_strides[i];
  }
  return patches;
}

void form_grads(const Convolution& conv, Data grads, double* squares) {
  (depthwise_cost(conv) < product_cost(conv) ? depthwise_grads : product_grads)(conv, grads,
                                                                                squares);
}

void cheapest_squares(const Convolution& conv, double* squares) {
  if (gram_cost(conv) < std::min(depthwise_cost(conv), product_cost(conv)))
    gram_squares(conv, squares);
  else
    form_grads(conv, {}, squares);
}

// Whether the gradients are empty or sums of nothing. If so, their norms are written.
bool trivial(const View& x, const View& g, const View& squares) {
  if (!is_empty(x) && !is_empty(g)) return false;
  fill_zeros(squares);
  return true;
}

}  // namespace

Bytes Convolution::x_bytes(int64_t sample, int64_t group, int64_t count) const {
  return Bytes::of(x.at(sample, group),
                   patches_in_place().pixels.add({count * x.channels, x.channel_stride, 0}));
}

Bytes Convolution::g_bytes(int64_t sample, int64_t group, int64_t count) const {
  return Bytes::of(g.at(sample, group),
                   g_positions().add({count * g.channels, g.channel_stride, 0}));
}

Axes Convolution::g_positions() const {
  Axes positions;
  for (const SpatialAxis& axis : axes) positions.add({axis.output, axis.g_stride, 0});
  return positions.packed(&Axis::to);
}

Patches Convolution::patches_in_place() const {
  return patches_with(*this, {axes[0].x_stride, axes[1].x_stride, axes[2].x_stride});
}

Patches Convolution::padded_patches(int64_t unit) const {
  const int64_t row = unit * axes[2].padded();
  return patches_with(*this, {row * axes[1].padded(), row, unit});
}

void conv_sample_grads(const View& x, const View& g, const Sizes& kernel_size, const Sizes& stride,
                       const Sizes& padding, const Sizes& dilation, int64_t groups,
                       const View& grads, const View& squares) {
  if (trivial(x, g, squares)) return fill_zeros(grads);
  expect_full_write(grads.data, bytes_of(grads));
  form_grads(describe(x, g, kernel_size, stride, padding, dilation, groups), grads,
             squares.as<double>());
}

void conv_squared_norms(const View& x, const View& g, const Sizes& kernel_size, const Sizes& stride,
                        const Sizes& padding, const Sizes& dilation, int64_t groups,
                        const View& squares) {
  if (trivial(x, g, squares)) return;
  cheapest_squares(describe(x, g, kernel_size, stride, padding, dilation, groups),
                   squares.as<double>());
}

void weighted_conv(const View& x, const View& g, const View& weights, const Sizes& kernel_size,
                   const Sizes& stride, const Sizes& padding, const Sizes& dilation, int64_t groups,
                   const View& sum) {
  if (is_empty(x) || is_empty(g)) return fill_zeros(sum);
  expect_full_write(sum.data, bytes_of(sum));
  weighted_grad(describe(x, g, kernel_size, stride, padding, dilation, groups), weights, sum);
}

void outer_squared_norms(const View& a, const View& g, const View& squares) {
  if (trivial(a, g, squares)) return;
  double* results = squares.as<double>();
  if (a.shape[1] == 1) {
    std::vector<double> g_norms(g.shape[0]);
    per_sample_norms({a}, squares);
    per_sample_norms({g}, {g_norms.data(), DType::kFloat64, {g.shape[0]}, {1}});
    for (size_t b = 0; b < g_norms.size(); ++b) results[b] = std::pow(results[b] * g_norms[b], 2);
    return;
  }
  const auto channels_first = [](View view) {
    std::swap(view.shape[1], view.shape[2]), std::swap(view.stride[1], view.stride[2]);
    return view;
  };
  // The norm is symmetric in its factors, and the wider one fills the vectors better.
  const bool swap = a.shape[2] > g.shape[2];
  cheapest_squares(
      describe(channels_first(swap ? g : a), channels_first(swap ? a : g), {1}, {1}, {0}, {1}, 1),
      results);
}

}  // namespace nk
