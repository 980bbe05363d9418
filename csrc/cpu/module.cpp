#include <string>
#include <vector>

#include "cpu/clipping/bindings.h"
#include "cpu/neighbours/bindings.h"
#include "cpu/threads.h"
#include "cpu/view_caster.h"

namespace {

// Best first. Python asks the baseline build, which runs anywhere.
std::vector<std::string> supported_targets() {
  std::vector<std::string> targets;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    targets.push_back("avx512");
  if (avx2) targets.push_back("avx2");
#endif
  targets.push_back("baseline");
  return targets;
}

void use_torch_threads(uintptr_t parallel_for, uintptr_t get_num_threads) {
  auto& threads = nk::torch_threads;
  threads.parallel_for = reinterpret_cast<decltype(threads.parallel_for)>(parallel_for);
  threads.get_num_threads = reinterpret_cast<decltype(threads.get_num_threads)>(get_num_threads);
}

}  // namespace

PYBIND11_MODULE(NK_MODULE, module) {
  module.def("supported_targets", &supported_targets);
  module.def("use_torch_threads", &use_torch_threads);
  nk::bind_clipping(module);
  nk::bind_neighbours(module);
}
