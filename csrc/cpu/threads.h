// Parallel loops on torch's own thread pool, so that set_num_threads holds and no second OpenMP
// runtime is loaded.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

namespace nk {

// Entry points of torch's stable C interface, handed over by Python at import.
struct TorchThreads {
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  int32_t (*get_num_threads)(uint32_t*);
};
inline TorchThreads torch_threads{};

inline int thread_count() {
  uint32_t count = 1;
  if (torch_threads.get_num_threads) torch_threads.get_num_threads(&count);
  return static_cast<int>(count);
}

// Calls body(task, worker) for each task in [0, tasks), handed out in order to whichever of the
// workers in [0, workers) is free. Workers may run one after another, so none may wait for another.
template <class Body>
void parallel_tasks(int64_t tasks, int workers, Body&& body) {
  workers = static_cast<int>(std::min<int64_t>(workers, tasks));
  if (workers <= 1 || !torch_threads.parallel_for) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  std::atomic<int64_t> next{0};
  std::atomic_flag failed = ATOMIC_FLAG_INIT;
  std::exception_ptr error;
  auto work = [&](int worker) {
    try {
      for (int64_t task; (task = next.fetch_add(1)) < tasks;) body(task, worker);
    } catch (...) {
      next = tasks;
      if (!failed.test_and_set()) error = std::current_exception();
    }
  };
  auto trampoline = [](int64_t worker, int64_t, void* context) {
    (*static_cast<decltype(work)*>(context))(static_cast<int>(worker));
  };
  torch_threads.parallel_for(0, workers, 1, trampoline, &work);
  if (error) std::rethrow_exception(error);
}

}  // namespace nk
