#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "cuda/add_noise.h"

namespace {

using nk::cuda::NoiseTarget;

// The fields of a NoiseTarget, in order. The Python launcher checks them and owns the memory.
using Row = std::tuple<uintptr_t, int, int64_t, int64_t, int64_t, int64_t, double, double>;

std::vector<NoiseTarget> targets(const std::vector<Row>& rows) {
  std::vector<NoiseTarget> result;
  result.reserve(rows.size());
  for (const auto& [address, dtype, count, height, width, offset, scale, std] : rows) {
    result.push_back({reinterpret_cast<void*>(address), static_cast<nk::cuda::DType>(dtype), count,
                      height, width, offset, scale, std});
  }
  return result;
}

nk::cuda::NoiseSource source(uintptr_t state, uintptr_t strength) {
  return {reinterpret_cast<const int64_t*>(state), reinterpret_cast<const float*>(strength)};
}

void add_noise(const std::vector<Row>& rows, uintptr_t state, uintptr_t strength, int device,
               uintptr_t stream) {
  nk::cuda::add_noise(targets(rows), source(state, strength), device,
                      reinterpret_cast<void*>(stream));
}

void add_noise_on_host(const std::vector<Row>& rows, uintptr_t state, uintptr_t strength) {
  nk::cuda::add_noise_on_host(targets(rows), source(state, strength));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("add_noise", &add_noise, without_gil);
  module.def("add_noise_on_host", &add_noise_on_host, without_gil);
  module.def("obstacle", &nk::cuda::obstacle, without_gil);
}
