// A convolution's input and output gradient, and the kernels that work on them.
#pragma once

#include <array>
#include <functional>

#include "cpu/clipping/copy.h"
#include "cpu/clipping/kernels.h"
#include "cpu/clipping/lookahead.h"

namespace nk {

struct SpatialAxis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;
  int64_t x_stride = 0, g_stride = 0;

  int64_t padded() const { return input + 2 * padding; }
};

// x or g.
struct Activations {
  Data data;
  int64_t channels;  // in a group
  int64_t sample_stride, channel_stride;

  Data at(int64_t sample, int64_t group, int64_t channel = 0) const {
    return data + (sample * sample_stride + (group * channels + channel) * channel_stride);
  }
};

// How to address the pixels of an input, which is padded if the convolution pads.
struct Patches {
  Axes taps, positions;  // `from` is the offset that each adds
  Axes pixels;           // copies the input to its place, which starts at `origin`
  int64_t origin = 0;
};

struct Convolution {
  Activations x, g;
  int64_t samples, groups;
  std::array<SpatialAxis, 3> axes;  // those that it lacks come first

  // The product over the axes of a member of theirs.
  template <class Member>
  int64_t volume(Member member) const;

  int64_t taps() const { return volume(&SpatialAxis::kernel); }
  int64_t positions() const { return volume(&SpatialAxis::output); }
  int64_t pixels() const { return volume(&SpatialAxis::input); }
  int64_t padded_pixels() const { return volume(&SpatialAxis::padded); }
  bool pads() const { return padded_pixels() != pixels(); }

  // The memory of a sample's `count` groups from `group` on.
  Bytes x_bytes(int64_t sample, int64_t group, int64_t count) const;
  Bytes g_bytes(int64_t sample, int64_t group, int64_t count) const;

  // g's positions, as the source of a copy to row-major order.
  Axes g_positions() const;
  // Those of x where it lies, for a convolution that does not pad.
  Patches patches_in_place() const;
  // Those of a padded, row-major copy of x whose pixels are `unit` elements apart.
  Patches padded_patches(int64_t unit) const;
};

template <class Member>
int64_t Convolution::volume(Member member) const {
  return std::invoke(member, axes[0]) * std::invoke(member, axes[1]) * std::invoke(member, axes[2]);
}

// Each method's cost is an estimate for one group of one sample, in vector multiply-adds. `grads`
// has the accumulator's dtype, and no address when only the norms are wanted.

// Forms the gradients with vectors of output channels.
double product_cost(const Convolution& conv);
void product_grads(const Convolution& conv, Data grads, double* squares);

// Forms the gradients with vectors of groups.
double depthwise_cost(const Convolution& conv);
void depthwise_grads(const Convolution& conv, Data grads, double* squares);

// ‖AᵀG‖² = ⟨AAᵀ, GGᵀ⟩, where A's rows are the patches.
double gram_cost(const Convolution& conv);
void gram_squares(const Convolution& conv, double* squares);

// Σ_b weights[b]·(sample b's gradient), in the layout of the layer's weight.
void weighted_grad(const Convolution& conv, const View& weights, Data result);

inline int vector_lanes(const Convolution& conv) {
  return conv.x.data.holds<double>() ? kLanes<double> : kLanes<float>;
}

}  // namespace nk
