#pragma once

#include "cpu/clipping/copy.h"
#include "cpu/clipping/memory.h"

namespace nk {

// A row-major block in scratch memory. Its rows are an odd number of cache lines apart, so that a
// column spreads over all the cache's sets.
template <class T>
class Block {
 public:
  Block(int64_t rows, int64_t columns) : pitch_(pitch_for(columns)), values_(rows * pitch_) {}

  static int64_t pitch_for(int64_t columns) { return (ceil_div(columns, kLine) | 1) * kLine; }

  T* data() const { return values_.get(); }
  T* row(int64_t i) const { return data() + i * pitch_; }
  int64_t pitch() const { return pitch_; }

  void clear(int64_t rows) const { std::fill_n(data(), rows * pitch_, T{}); }

  // Fills `width` columns, and zeros up to a whole vector. `columns.to` places the source's
  // columns.
  void pack(Data from, const Axes& rows, const Axes& columns, int64_t width) const {
    const int64_t zeros_from = columns.volume() < width ? 0 : width / kLanes<T> * kLanes<T>;
    for (int64_t i = 0, count = rows.volume(); zeros_from < width && i < count; ++i)
      for (int64_t j = zeros_from; j < width; j += kLanes<T>) store(row(i) + j, Vec<T>{});
    copy(data(), from, rows.packed(&Axis::to, pitch_).add(columns));
  }
  void pack(Data from, const Axes& rows, const Axes& columns) const {
    pack(from, rows, columns.packed(&Axis::to), columns.volume());
  }

 private:
  static constexpr int64_t kLine = 64 / sizeof(T);
  int64_t pitch_;
  Scratch<T> values_;
};

}  // namespace nk
