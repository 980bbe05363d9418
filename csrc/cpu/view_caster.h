// Lets a bound function take a torch tensor, or a NumPy array, as a View without linking either.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "cpu/view.h"

namespace pybind11::detail {

template <>
struct type_caster<nk::View> {
  PYBIND11_TYPE_CASTER(nk::View, const_name("Tensor"));

  bool load(handle tensor, bool) {
    static const Names names;
    if (tensor.is_none()) return false;
    if (PyObject_CheckBuffer(tensor.ptr())) return load_array(tensor);
    value.data = reinterpret_cast<void*>(tensor.attr(names.data_ptr)().cast<uintptr_t>());
    read(tensor.attr(names.shape), value.shape);
    read(tensor.attr(names.stride)(), value.stride);
    if (!value.data && std::count(value.shape.begin(), value.shape.end(), 0) == 0)
      throw value_error("a tensor has no memory: its storage was freed, or it is a wrapper");
    const object dtype = tensor.attr(names.dtype);
    int code = 0;
    while (code < kKnown && !dtype.is(names.dtypes[code])) ++code;
    value.dtype = static_cast<nk::DType>(code);
    return true;
  }

 private:
  static constexpr int kKnown = static_cast<int>(nk::DType::kOther);

  // Never released: static destructors run after the interpreter has gone.
  struct Names {
    handle data_ptr = PyUnicode_InternFromString("data_ptr");
    handle shape = PyUnicode_InternFromString("shape");
    handle stride = PyUnicode_InternFromString("stride");
    handle dtype = PyUnicode_InternFromString("dtype");
    handle dtypes[kKnown];

    Names() {
      const module_ torch = module_::import("torch");
      int code = 0;
      for (const char* name : {"float32", "float64", "bfloat16", "float16", "int64", "int32"})
        dtypes[code++] = object(torch.attr(name)).release();
    }
  };

  // The array is aligned and in native byte order, and the caller keeps it alive.
  bool load_array(handle array) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_RECORDS_RO)) throw error_already_set();
    value.data = buffer.buf;
    value.shape.assign(buffer.shape, buffer.shape + buffer.ndim);
    value.stride.assign(buffer.strides, buffer.strides + buffer.ndim);
    for (int64_t& stride : value.stride) stride /= buffer.itemsize;
    const char code = std::string_view(buffer.format).back();
    value.dtype = code == 'f'   ? nk::DType::kFloat32
                  : code == 'd' ? nk::DType::kFloat64
                  : code == 'e' ? nk::DType::kFloat16
                                : nk::DType::kOther;
    PyBuffer_Release(&buffer);
    return true;
  }

  static void read(const tuple& sizes, std::vector<int64_t>& out) {
    out.reserve(sizes.size());
    for (handle size : sizes) out.push_back(size.cast<int64_t>());
  }
};

}  // namespace pybind11::detail
