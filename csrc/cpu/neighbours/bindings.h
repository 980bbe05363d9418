#pragma once

#include "cpu/view_caster.h"

namespace nk {

inline void bind_neighbours(pybind11::module_& module) {}

}  // namespace nk
