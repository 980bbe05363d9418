// Gradients of convolutions with few channels in a group: each lane of a vector takes one group.
#include "cpu/clipping/convolution.h"
#include "cpu/clipping/memory.h"
#include "cpu/clipping/squares.h"
#include "cpu/clipping/work.h"

namespace nk {
namespace {

constexpr int kTapsAtOnce = 9;
constexpr int64_t kPositionsAtOnce = 256;

// sums[tap] += Σ_p x[taps[tap] + steps[p]]·g[p], with a vector at each of those places.
template <class T>
void correlate(const T* x, const int64_t* taps, const int64_t* steps, const T* g, int64_t positions,
               T* sums) {
  constexpr int L = kLanes<T>;
  const T* shifted[kTapsAtOnce];
  Vec<T> partial[kTapsAtOnce];
#pragma GCC unroll 9
  for (int t = 0; t < kTapsAtOnce; ++t) {
    shifted[t] = x + taps[t], partial[t] = Vec<T>{};
    asm("" : "+r"(shifted[t]));  // keeps the sum in a register of its own
  }
  for (int64_t p = 0; p < positions; ++p) {
    const Vec<T> gradient = load(g + p * L);
#pragma GCC unroll 9
    for (int t = 0; t < kTapsAtOnce; ++t) partial[t] += load(shifted[t] + steps[p]) * gradient;
  }
#pragma GCC unroll 9
  for (int t = 0; t < kTapsAtOnce; ++t) store(sums + t * L, load(sums + t * L) + partial[t]);
}

template <class T>
void run(const Convolution& conv, Data grads, double* squares) {
  constexpr int L = kLanes<T>;
  const Patches patches = conv.padded_patches(L);
  const std::vector<int64_t> steps = patches.positions.offsets();
  std::vector<int64_t> taps = patches.taps.offsets();
  taps.resize(round_up(conv.taps(), kTapsAtOnce));
  const Boxes slices(conv.g_positions().merged(), kPositionsAtOnce);
  const int64_t ins = conv.x.channels, outs = conv.g.channels, pitch = conv.groups * outs;

  const auto part = [&](int64_t sample, int64_t index) {
    const int64_t group = index / ins * L, in = index % ins;
    const int64_t lanes = std::min<int64_t>(L, conv.groups - group);
    const Scratch<T> x(conv.padded_pixels() * L), g(slices.largest() * L), sums(taps.size() * L);
    if (conv.pads() || lanes < L) std::fill_n(x.get(), conv.padded_pixels() * L, T{});
    if (lanes < L) std::fill_n(g.get(), slices.largest() * L, T{});
    copy(x.get() + patches.origin, conv.x.at(sample, group, in),
         Axes(patches.pixels).add({lanes, ins * conv.x.channel_stride, 1}));
    double total = 0;
    for (int64_t out = 0; out < outs; ++out) {
      std::fill_n(sums.get(), taps.size() * L, T{});
      for (int64_t s = 0; s < slices.count(); ++s) {
        const Box slice = slices[s];
        copy(g.get(), conv.g.at(sample, group, out) + slice.from,
             slice.axes.packed(&Axis::to, L).add({lanes, outs * conv.g.channel_stride, 1}));
        for (size_t t = 0; t < taps.size(); t += kTapsAtOnce)
          correlate(x.get(), &taps[t], &steps[slice.first], g.get(), slice.axes.volume(),
                    sums.get() + t * L);
      }
      total += sum_squares(sums.get(), conv.taps() * L);
      if (grads.address)
        copy(grads + ((sample * ins + in) * conv.taps() * pitch + group * outs + out), sums.get(),
             {{conv.taps(), L, pitch}, {lanes, 1, outs}});
    }
    return total;
  };
  sum_parts(squares, conv.samples, ceil_div(conv.groups, L) * ins,
            1.0 * L * outs * (conv.pixels() + conv.positions()), part);
}

}  // namespace

double depthwise_cost(const Convolution& conv) {
  const double per_pair = conv.positions() * (1.5 * round_up(conv.taps(), kTapsAtOnce) + 8) + 200;
  const double per_vector =
      conv.x.channels * (conv.g.channels * per_pair + 8.0 * conv.padded_pixels());
  return per_vector * ceil_div(conv.groups, vector_lanes(conv)) / conv.groups;
}

void depthwise_grads(const Convolution& conv, Data grads, double* squares) {
  with_accumulator(conv.x.data.dtype,
                   [&](auto type) { run<decltype(type)>(conv, grads, squares); });
}

}  // namespace nk
