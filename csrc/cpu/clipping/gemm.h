// The matrix product behind every compute-bound clipping kernel.
#pragma once

#include "cpu/clipping/block.h"
#include "cpu/clipping/lookahead.h"

namespace nk {

// The depth of one product. A tile's columns of the right factor then stay in the first cache.
constexpr int64_t kDepthBlock = kVectorBytes == 64 ? 128 : 256;
constexpr int kTileRows = 6, kTileVectors = kRegisters == 32 ? 4 : 2;

// Element (i, k) is data[rows[i] + steps[k]]: a matrix of any strides, or a convolution's patches.
template <class T>
struct Indexed {
  const T* data;
  const int64_t* rows;
  const int64_t* steps;
};

// A packed block as the transposed left factor of a product.
template <class T>
class Transposed {
 public:
  Transposed(const Block<T>& block, int64_t depth, int64_t columns)
      : data_(block.data()), tables_(depth + columns), depth_(depth) {
    for (int64_t k = 0; k < depth; ++k) tables_.get()[k] = k * block.ld();
    for (int64_t i = 0; i < columns; ++i) tables_.get()[depth + i] = i;
  }
  Indexed<T> indexed() const { return {data_, tables_.get() + depth_, tables_.get()}; }

 private:
  const T* data_;
  Buffer<int64_t> tables_;
  int64_t depth_;
};

struct Product {
  int64_t rows, columns, depth;
  bool accumulate;     // add to the result instead of replacing it
  bool lower = false;  // only the lower triangle is wanted; above it the result is unspecified
  Lookahead* lookahead = nullptr;
};

// How often a product's innermost loop runs.
template <class T>
int64_t inner_steps(int64_t rows, int64_t columns, int64_t depth) {
  return ceil_div(rows, kTileRows) * ceil_div(columns, kTileVectors * kLanes<T>) * depth;
}

// c = a·b, where the rows of c are `ld`, its leading dimension, apart. It runs on the calling
// thread.
template <class T>
void multiply(const Product& product, const Indexed<T>& a, const Block<T>& b, T* c, int64_t ld);

}  // namespace nk
