// Packing reads many short runs, which the processor's prefetcher cannot follow, and multiplying
// reads no memory at all. Fetching the operands in order, ahead of time, fills both gaps.
#pragma once

#include <utility>

#include "cpu/clipping/copy.h"

namespace nk {

constexpr int kCacheLine = 64;

NK_INLINE void fetch_line(const char* address) { __builtin_prefetch(address, 0, 2); }

struct Bytes {
  const char* first = nullptr;
  int64_t count = 0;

  // What `axes` covers from `data` on, or nothing if it has gaps.
  static Bytes of(Data data, const Axes& axes) {
    if (!axes.sorted(&Axis::from).dense(&Axis::from)) return {};
    return {data.address, axes.volume() * data.width()};
  }

  Bytes share(int64_t part, int64_t parts) const {
    return {first + count / parts * part, count / parts};
  }

  void fetch() const {
    for (int64_t i = 0; i < count; i += kCacheLine) fetch_line(first + i);
  }
};

// Two ranges to fetch evenly over `steps` steps of a loop, a cache line a step at most.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(Bytes one, Bytes other, int64_t steps)
      : now_(one),
        later_(other),
        pace_(std::min<int64_t>(kCacheLine, ceil_div(one.count + other.count, steps))) {}

  int64_t pace() const { return pace_; }

  // The address from which to fetch, `pace()` bytes further at each of the next steps, or null.
  const char* take(int64_t steps) {
    if (now_.count <= 0) now_ = std::exchange(later_, {});
    if (now_.count <= 0) return nullptr;
    now_.count -= steps * pace_;
    return std::exchange(now_.first, now_.first + steps * pace_);
  }

 private:
  Bytes now_, later_;
  int64_t pace_ = 0;
};

}  // namespace nk
