#pragma once

#include "cpu/clipping/kernels.h"
#include "cpu/view_caster.h"

namespace nk {

inline void bind_clipping(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
#if defined(__AVX512F__)
  module.attr("has_bfloat16_dot") = __builtin_cpu_supports("avx512bf16") != 0;
#else
  module.attr("has_bfloat16_dot") = false;
#endif
  module.def("add_noise", &add_noise, without_gil);
  module.def("sample_squares", &sample_squares, without_gil);
  module.def("per_sample_norms", &per_sample_norms, without_gil);
  module.def("weighted_sum", &weighted_sum, without_gil);
  module.def("clip_accumulate", &clip_accumulate, without_gil);
  module.def("outer_squares", &outer_squares, without_gil);
  module.def("weighted_outer", &weighted_outer, without_gil);
  module.def("conv_sample_grads", &conv_sample_grads, without_gil);
  module.def("conv_squares", &conv_squares, without_gil);
  module.def("weighted_conv", &weighted_conv, without_gil);
  module.def("affine_sample_grads", &affine_sample_grads, without_gil);
  module.def("embedding_squares", &embedding_squares, without_gil);
}

}  // namespace nk
