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
  module.def("sample_squared_norms", &sample_squared_norms, without_gil);
  module.def("per_sample_norms", &per_sample_norms, without_gil);
  module.def("weighted_sum", &weighted_sum, without_gil);
  module.def("clip_accumulate", &clip_accumulate, without_gil);
  module.def("outer_squared_norms", &outer_squared_norms, without_gil);
  module.def("weighted_weight_grad", &weighted_weight_grad, without_gil);
  module.def("conv_sample_grads", &conv_sample_grads, without_gil);
  module.def("conv_squared_norms", &conv_squared_norms, without_gil);
  module.def("weighted_conv", &weighted_conv, without_gil);
  module.def("affine_sample_grads", &affine_sample_grads, without_gil);
  module.def("embedding_squared_norms", &embedding_squared_norms, without_gil);
}

}  // namespace nk
