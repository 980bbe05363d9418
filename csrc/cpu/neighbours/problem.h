// One search of one set of points, and the means to interrupt it.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <thread>

#include "cpu/buffer.h"
#include "cpu/rounding.h"
#include "cpu/view.h"

namespace nk::neighbours {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

enum class Metric { kEuclidean, kCosine, kInnerProduct };

// Rows of adjacent features, which start `ld`, the leading dimension, apart.
struct Points {
  Points(const void* data, DType dtype, int64_t count, int64_t width)
      : data(data), dtype(dtype), count(count), width(width), offset(0), ld(width) {}

  // A [count, width] tensor, or set `set` of a [sets, count, width] one.
  explicit Points(const View& view, int64_t set = 0)
      : Points(view.data, view.dtype, view.shape.end()[-2], view.shape.back()) {
    offset = set * view.stride[0], ld = view.stride.end()[-2];
  }

  Points rows(int64_t begin, int64_t end) const {
    Points some = *this;
    some.count = end - begin, some.offset += begin * ld;
    return some;
  }

  template <class T>
  const T* row(int64_t index) const {
    return static_cast<const T*>(data) + (offset + index * ld);
  }

  int64_t element_bytes() const {
    return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
  }
  int64_t row_bytes() const { return width * element_bytes(); }
  const char* bytes(int64_t index) const {
    return static_cast<const char*>(data) + (offset + index * ld) * element_bytes();
  }

  const void* data;
  DType dtype;
  int64_t count, width, offset, ld;
};

inline bool same_bytes(const Points& a, int64_t i, const Points& b, int64_t j) {
  return a.dtype == b.dtype && (!a.width || !std::memcmp(a.bytes(i), b.bytes(j), a.row_bytes()));
}

// Visits every block once, in no useful order: on sorted data, each block in turn could beat all
// those before it and fill the lists again.
inline int64_t scattering_stride(int64_t blocks) {
  int64_t stride = 1 + blocks * 618 / 1000;
  while (blocks && std::gcd(stride, blocks) != 1) ++stride;
  return stride;
}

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

struct Basis;

struct Problem {
  Points queries, reference;
  Metric metric;
  bool self;
  int64_t k;
  void* distances;     // [queries, k] of float, or of double for double queries
  int64_t* indices;    // [queries, k]
  void* estimates;     // [queries] like the distances, or null
  Job* job;            // null if the search is over in a moment
  const Basis* basis;  // null unless the points mostly vary in a few directions

  int64_t result_bytes() const { return queries.dtype == DType::kFloat64 ? 8 : 4; }

  void check() const {
    if (job) job->check();
  }
  void advance(int64_t pairs) const {
    if (job) job->advance(pairs);
  }
};

}  // namespace nk::neighbours
