#pragma once

#include "cpu/buffer.h"
#include "cpu/clipping/copy.h"

namespace nk {

// A row-major block in scratch memory. Its rows are an odd number of cache lines apart, so that a
// column spreads over all the cache's sets.
template <class T>
class Block {
 public:
  Block(int64_t rows, int64_t columns) : ld_(leading_dimension(columns)), values_(rows * ld_) {}

  static int64_t leading_dimension(int64_t columns) {
    return (ceil_div(columns, kLine) | 1) * kLine;
  }

  T* data() const { return values_.get(); }
  T* row(int64_t i) const { return data() + i * ld_; }
  int64_t ld() const { return ld_; }

  void clear(int64_t rows) const { std::fill_n(data(), rows * ld_, T{}); }

  // Fills `width` columns, and zeros up to a whole vector. `columns.to` places the source's
  // columns.
  void pack(Data from, const Axes& rows, const Axes& columns, int64_t width) const {
    const int64_t zeros_from = columns.volume() < width ? 0 : width / kLanes<T> * kLanes<T>;
    for (int64_t i = 0, count = rows.volume(); zeros_from < width && i < count; ++i)
      for (int64_t j = zeros_from; j < width; j += kLanes<T>) store(row(i) + j, Vec<T>{});
    copy(data(), from, rows.packed(&Axis::to, ld_).add(columns));
  }
  void pack(Data from, const Axes& rows, const Axes& columns) const {
    pack(from, rows, columns.packed(&Axis::to), columns.volume());
  }

 private:
  static constexpr int64_t kLine = 64 / sizeof(T);
  int64_t ld_;
  Buffer<T> values_;
};

}  // namespace nk
