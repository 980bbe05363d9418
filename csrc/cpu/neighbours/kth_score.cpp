#include "cpu/neighbours/kth_score.h"

#include "cpu/neighbours/lanes.h"
#include "cpu/neighbours/problem.h"

namespace nk::neighbours {

// It bisects the integers that the scores are ordered by.
float kth_score(const float* scores, int64_t count, int64_t k, int64_t surplus) {
  Floats lows = broadcast(kInfinity), highs = -lows;
  for (int64_t i = 0; i < count; i += kWidth)
    lows = lesser(load(scores + i), lows), highs = greater(load(scores + i), highs);
  int64_t low = in_order(bit_cast<int32_t>(least_lane(lows)));
  int64_t high = in_order(bit_cast<int32_t>(greatest_lane(highs)));
  int64_t found = bit_cast<int32_t>(kInfinity);
  while (low <= high) {
    const int64_t middle = (low + high) >> 1;
    const Floats pivot = Floats(broadcast(in_order(static_cast<int32_t>(middle))));
    int64_t extra = -k;
    for (int64_t i = 0; i < count; i += kWidth)
      extra += count_lanes(at_most(load(scores + i), pivot));
    if (static_cast<uint64_t>(extra) <= static_cast<uint64_t>(surplus)) return pivot[0];
    const int64_t enough = -int64_t{extra > 0};  // a mask: this would be a coin toss as a branch
    found = (middle & enough) | (found & ~enough);
    high = ((middle - 1) & enough) | (high & ~enough);
    low = (low & enough) | ((middle + 1) & ~enough);
  }
  return bit_cast<float>(in_order(static_cast<int32_t>(found)));
}

}  // namespace nk::neighbours
