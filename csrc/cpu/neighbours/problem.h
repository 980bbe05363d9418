// One search of one set of points, and the means to interrupt it.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <limits>
#include <thread>

#include "cpu/buffer.h"
#include "cpu/rounding.h"
#include "cpu/view.h"

namespace nk::neighbours {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Set `set` of a [sets, count, width] tensor whose last stride is 1. Its rows are `ld`, the leading
// dimension, apart.
struct Points {
  Points(const View& view, int64_t set)
      : data(view.data),
        dtype(view.dtype),
        count(view.shape[1]),
        width(view.shape[2]),
        offset(set * view.stride[0]),
        ld(view.stride[1]) {}

  template <class T>
  const T* row(int64_t index) const {
    return static_cast<const T*>(data) + (offset + index * ld);
  }

  const void* data;
  DType dtype;
  int64_t count, width, offset, ld;
};

// Counts finished work and lets the calling thread report it. If `report` throws, as it does on
// Ctrl-C, every worker leaves at its next check.
class Job {
 public:
  Job(double pairs, std::function<void(double)> report) : pairs_(pairs), report_(report) {}

  void advance(int64_t pairs) {
    done_.fetch_add(pairs, std::memory_order_relaxed);
    check();
  }

  void check() {
    if (stopped_.load(std::memory_order_acquire)) std::rethrow_exception(reason_);
    if (std::this_thread::get_id() != caller_ || Clock::now() < due_) return;
    try {
      report_(std::min(1.0, done_.load(std::memory_order_relaxed) / pairs_));
    } catch (...) {
      reason_ = std::current_exception();
      stopped_.store(true, std::memory_order_release);
      throw;
    }
    due_ = Clock::now() + kInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};

  const double pairs_;
  const std::function<void(double)> report_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point due_ = Clock::now() + kInterval;
  std::atomic<int64_t> done_{0};
  std::atomic<bool> stopped_{false};
  std::exception_ptr reason_;
};

struct Problem {
  Points queries, reference;
  bool self;
  int64_t k;
  void* distances;   // [queries, k] of float, or of double for double input
  int64_t* indices;  // [queries, k]
  void* estimates;   // [queries] like the distances, or null
  Job* job;          // null if the search is over in a moment

  void check() const {
    if (job) job->check();
  }
  void advance(int64_t pairs) const {
    if (job) job->advance(pairs);
  }
};

}  // namespace nk::neighbours
