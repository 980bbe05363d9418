// Gradients of convolutions with few channels in a group: each lane of a vector takes one group.
#include "cpu/clipping/block.h"
#include "cpu/clipping/convolution.h"
#include "cpu/clipping/squares.h"
#include "cpu/clipping/work.h"

namespace nk {
namespace {

constexpr int kTapsAtOnce = 9;
constexpr int64_t kPositionsAtOnce = 256;
// The size of a task's padded input, if one vector of groups allows. Interleaved channels want it
// large, so that whole pixels are read; planes timed 15% faster when it is small.
constexpr int64_t kPlanarElements = 16 << 10, kInterleavedElements = 128 << 10;

// sums[tap] += Σ_p x[taps[tap] + steps[p]]·g[p], with a vector at each of those places.
template <class T>
void correlate(const T* x, const int64_t* taps, const int64_t* steps, const T* g, int64_t ld,
               int64_t positions, T* sums) {
  const T* shifted[kTapsAtOnce];
  Vec<T> partial[kTapsAtOnce];
#pragma GCC unroll 9
  for (int t = 0; t < kTapsAtOnce; ++t) {
    shifted[t] = x + taps[t], partial[t] = Vec<T>{};
    asm("" : "+r"(shifted[t]));  // keeps the sum in a register of its own
  }
  for (int64_t p = 0; p < positions; ++p) {
    const Vec<T> gradient = load(g + p * ld);
#pragma GCC unroll 9
    for (int t = 0; t < kTapsAtOnce; ++t) partial[t] += load(shifted[t] + steps[p]) * gradient;
  }
#pragma GCC unroll 9
  for (int t = 0; t < kTapsAtOnce; ++t) store(sums + t * ld, load(sums + t * ld) + partial[t]);
}

// Zeroes the pixels that the input does not cover: those between its rows, and around them.
template <class T>
void clear_border(const Convolution& conv, int64_t origin, const Block<T>& x) {
  const auto& [planes, rows, columns] = conv.axes;
  T* covered = x.data();
  for (int64_t plane = 0; plane < planes.input; ++plane) {
    for (int64_t row = 0; row < rows.input; ++row) {
      T* start = x.row((plane * rows.padded() + row) * columns.padded()) + origin;
      std::fill(covered, start, T{});
      covered = start + columns.input * x.ld();
    }
  }
  std::fill(covered, x.row(conv.padded_pixels()), T{});
}

template <class T>
void run(const Convolution& conv, Data grads, double* squares) {
  constexpr int L = kLanes<T>;
  const int64_t budget = conv.x.channel_stride == 1 ? kInterleavedElements : kPlanarElements;
  const int64_t most = std::max<int64_t>(L, budget / conv.padded_pixels() / L * L);
  const int64_t span = even_block(conv.groups, most, L), ld = Block<T>::leading_dimension(span);
  const Patches patches = conv.padded_patches(ld);
  const std::vector<int64_t> steps = patches.positions.offsets();
  std::vector<int64_t> taps = patches.taps.offsets();
  taps.resize(round_up(conv.taps(), kTapsAtOnce));
  const Boxes slices(conv.g_positions().merged(), kPositionsAtOnce);
  const int64_t ins = conv.x.channels, outs = conv.g.channels, grads_ld = conv.groups * outs;

  const auto part = [&](int64_t sample, int64_t index) {
    const int64_t group = index / ins * span, in = index % ins;
    const int64_t groups = std::min(span, conv.groups - group);
    const Block<T> x(conv.padded_pixels(), span), g(slices.largest(), span),
        sums(taps.size(), span);
    if (in == 0)
      conv.x_bytes(sample, group, groups).fetch(), conv.g_bytes(sample, group, groups).fetch();
    groups % L ? x.clear(conv.padded_pixels()) : clear_border(conv, patches.origin, x);
    copy(x.data() + patches.origin, conv.x.at(sample, group, in),
         Axes(patches.pixels).add({groups, ins * conv.x.channel_stride, 1}));
    double total = 0;
    for (int64_t out = 0; out < outs; ++out) {
      sums.clear(taps.size());
      for (int64_t s = 0; s < slices.count(); ++s) {
        const Box slice = slices[s];
        g.pack(conv.g.at(sample, group, out) + slice.from, slice.axes,
               {{groups, outs * conv.g.channel_stride, 1}});
        for (int64_t lane = 0; lane < groups; lane += L)
          for (size_t t = 0; t < taps.size(); t += kTapsAtOnce)
            correlate(x.data() + lane, &taps[t], &steps[slice.first], g.data() + lane, ld,
                      slice.axes.volume(), sums.row(t) + lane);
      }
      total += sum_squares(sums.data(), conv.taps() * ld);
      if (grads.address)
        copy(grads + ((sample * ins + in) * conv.taps() * grads_ld + group * outs + out),
             sums.data(), {{conv.taps(), ld, grads_ld}, {groups, 1, outs}});
    }
    return total;
  };
  sum_parts(squares, conv.samples, ceil_div(conv.groups, span) * ins,
            1.0 * span * outs * (conv.pixels() + conv.positions()), part);
}

// Of copying a vector of groups, which is a gather if their channels lie side by side.
double copy_cost(const Activations& tensor) {
  return tensor.channel_stride == 1 && tensor.channels > 1 ? 64 : 8;
}

}  // namespace

double depthwise_cost(const Convolution& conv) {
  const double per_position = 1.5 * round_up(conv.taps(), kTapsAtOnce) + copy_cost(conv.g);
  const double per_input = conv.g.channels * (conv.positions() * per_position + 200) +
                           conv.padded_pixels() * copy_cost(conv.x);
  return conv.x.channels * per_input * ceil_div(conv.groups, vector_lanes(conv)) / conv.groups;
}

void depthwise_grads(const Convolution& conv, Data grads, double* squares) {
  with_accumulator(conv.x.data.dtype,
                   [&](auto type) { run<decltype(type)>(conv, grads, squares); });
}

}  // namespace nk
