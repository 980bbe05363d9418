// The matrix product behind every compute-bound clipping kernel.
#pragma once

#include "cpu/clipping/copy.h"
#include "cpu/clipping/memory.h"

namespace nk {

// The depth of one product. A tile's columns of the right factor then stay in the first cache.
constexpr int64_t kDepthBlock = kVectorBytes == 64 ? 128 : 256;
constexpr int kTileRows = 6;

// Element (i, k) is data[rows[i] + steps[k]]: a matrix of any strides, or a convolution's patches.
template <class T>
struct Indexed {
  const T* data;
  const int64_t* rows;
  const int64_t* steps;
};

// A row-major block in scratch memory. Its rows are an odd number of cache lines apart, so that a
// column spreads over all the cache's sets.
template <class T>
class Block {
 public:
  Block(int64_t rows, int64_t columns)
      : pitch_((ceil_div(columns, kLine) | 1) * kLine), values_(rows * pitch_) {}

  T* data() const { return values_.get(); }
  T* row(int64_t i) const { return data() + i * pitch_; }
  int64_t pitch() const { return pitch_; }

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

// A packed block as the transposed left factor of a product.
template <class T>
class Transposed {
 public:
  Transposed(const Block<T>& block, int64_t depth, int64_t columns)
      : data_(block.data()), tables_(depth + columns), depth_(depth) {
    for (int64_t k = 0; k < depth; ++k) tables_.get()[k] = k * block.pitch();
    for (int64_t i = 0; i < columns; ++i) tables_.get()[depth + i] = i;
  }
  Indexed<T> indexed() const { return {data_, tables_.get() + depth_, tables_.get()}; }

 private:
  const T* data_;
  Scratch<int64_t> tables_;
  int64_t depth_;
};

struct Product {
  int64_t rows, columns, depth;
  bool accumulate;     // add to the result instead of replacing it
  bool lower = false;  // only the lower triangle is wanted; above it the result is unspecified
};

// c = a·b, where the rows of c are `pitch` apart. It runs on the calling thread.
template <class T>
void multiply(const Product& product, const Indexed<T>& a, const Block<T>& b, T* c, int64_t pitch);

}  // namespace nk
