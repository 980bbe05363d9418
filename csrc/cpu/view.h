// A borrowed, strided tensor. The Python launchers check shapes and dtypes and own the memory.
#pragma once

#include <cstdint>
#include <vector>

namespace nk {

enum class DType { kFloat32, kFloat64, kBFloat16, kFloat16, kInt64, kInt32, kOther };

struct View {
  void* data = nullptr;
  DType dtype = DType::kOther;
  std::vector<int64_t> shape;
  std::vector<int64_t> stride;  // in elements

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace nk
