#pragma once

#include "cpu/neighbours/search.h"
#include "cpu/view_caster.h"

namespace nk {

inline void bind_neighbours(pybind11::module_& module) {
  namespace py = pybind11;
  using namespace neighbours;
  using Optional = const std::optional<View>&;
  using Released = py::call_guard<py::gil_scoped_release>;

  static constexpr auto reporter = [](py::handle report) {
    return [report](double share) {
      const py::gil_scoped_acquire held;
      if (PyErr_CheckSignals()) throw py::error_already_set();
      report(share);
    };
  };
  static constexpr auto named = [](std::string_view metric) {
    return metric == "cosine"          ? Metric::kCosine
           : metric == "inner_product" ? Metric::kInnerProduct
                                       : Metric::kEuclidean;
  };

  module.def(
      "search",
      [](const View& x, Optional reference, std::string_view metric, Optional basis,
         const View& distances, const View& indices, Optional estimates, py::handle report) {
        search(x, reference, named(metric), basis, distances, indices, estimates, reporter(report));
      },
      Released());
  module.def(
      "search_ragged",
      [](const View& x, Optional reference, std::string_view metric, const View& ranges,
         const View& distances, const View& indices, py::handle report) {
        search_ragged(x, reference, named(metric), ranges, distances, indices, reporter(report));
      },
      Released());
  module.def(
      "search_backward",
      [](const View& grad, const View& x, Optional reference, std::string_view metric,
         Optional estimates, const View& distances, const View& indices, const View& to_x,
         Optional to_reference) {
        backward(grad, x, reference, named(metric), estimates, distances, indices, to_x,
                 to_reference);
      },
      Released());
  // Local, since the build for each instruction set has a class of this name.
  py::class_<Index>(module, "Index", py::module_local())
      .def(py::init([](const View& reference, std::string_view metric, Optional basis) {
        const py::gil_scoped_release released;
        return Index(reference, named(metric), basis);
      }))
      .def(
          "search",
          [](const Index& index, const View& x, Optional excluded, const View& distances,
             const View& indices, py::handle report) {
            index.search(x, excluded, distances, indices, reporter(report));
          },
          Released());
}

}  // namespace nk
