#pragma once

#include "cpu/neighbours/search.h"
#include "cpu/view_caster.h"

namespace nk {

inline void bind_neighbours(pybind11::module_& module) {
  namespace py = pybind11;
  module.def(
      "search", [](const View& x, const std::optional<View>& reference, const View& distances,
                   const View& indices, const std::optional<View>& estimates, py::handle report) {
        const py::gil_scoped_release released;
        neighbours::search(x, reference, distances, indices, estimates, [report](double share) {
          const py::gil_scoped_acquire held;
          if (PyErr_CheckSignals()) throw py::error_already_set();
          report(share);
        });
      });
  module.def("search_backward", &neighbours::backward, py::call_guard<py::gil_scoped_release>());
}

}  // namespace nk
