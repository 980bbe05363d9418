#pragma once

#include "cpu/clipping/axes.h"

namespace nk {

// Cuts `copies` results of m × n into one block a task. Each task packs its own operands, so larger
// blocks pack less. The cuts do not change the order of any sum, so they may follow the threads.
struct Tiling {
  static constexpr int64_t kLeastSide = 32;
  int64_t height, width, down, across;

  Tiling(int64_t copies, int64_t m, int64_t n, int64_t most_rows, int64_t most_columns, int workers)
      : down(ceil_div(m, most_rows)), across(ceil_div(n, most_columns)) {
    const auto uneven = [&](int64_t tasks) { return tasks % workers && tasks < 4 * workers; };
    while (uneven(copies * down * across) && std::max(m / down, n / across) >= 2 * kLeastSide)
      ++(m / down > n / across ? down : across);
    height = round_up(ceil_div(m, down), 2), width = round_up(ceil_div(n, across), 16);
    down = ceil_div(m, height), across = ceil_div(n, width);
  }

  int64_t count() const { return down * across; }
  int64_t row(int64_t task) const { return task / across % down * height; }
  int64_t column(int64_t task) const { return task % across * width; }
};

}  // namespace nk
