// One strided, converting copy. It brings every layout and dtype to the one that a kernel wants.
#pragma once

#include "cpu/clipping/axes.h"
#include "cpu/simd.h"

namespace nk {

// A pointer whose element type is known at run time.
struct Data {
  char* address = nullptr;
  DType dtype = DType::kOther;

  Data() = default;
  Data(const View& view) : address(view.as<char>()), dtype(view.dtype) {}
  Data(float* values) : address(reinterpret_cast<char*>(values)), dtype(DType::kFloat32) {}
  Data(double* values) : address(reinterpret_cast<char*>(values)), dtype(DType::kFloat64) {}

  int width() const { return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2; }

  Data operator+(int64_t elements) const {
    Data moved = *this;
    moved.address += elements * width();
    return moved;
  }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(address);
  }

  template <class T>
  bool holds() const {
    return dtype == Data(static_cast<T*>(nullptr)).dtype;
  }
};

// Calls body with a value of the type that sums of `dtype` are kept in.
template <class Body>
decltype(auto) with_accumulator(DType dtype, Body&& body) {
  return dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

// The axes of `view` from `first` on, as the source of a copy to row-major order.
inline Axes axes_of(const View& view, size_t first = 0) {
  Axes axes;
  for (size_t i = first; i < view.shape.size(); ++i) axes.add({view.shape[i], view.stride[i], 0});
  return axes.packed(&Axis::to);
}

inline bool is_empty(const View& view, size_t first = 0) {
  return std::find(view.shape.begin() + first, view.shape.end(), 0) != view.shape.end();
}

inline int64_t count_of(const View& view) { return is_empty(view) ? 0 : axes_of(view).volume(); }
inline int64_t bytes_of(const View& view) { return count_of(view) * Data(view).width(); }

// Of a result, which has no gaps.
inline void fill_zeros(const View& view) { std::fill_n(view.as<char>(), bytes_of(view), 0); }

// One side is float32 or float64. It runs on the calling thread.
void copy(Data to, Data from, const Axes& axes);

}  // namespace nk
