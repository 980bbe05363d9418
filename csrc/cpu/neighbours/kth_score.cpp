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

// The k-th of the minima of disjoint groups bounds the k-th of all the scores.
float kth_score_bound(const float* scores, int64_t count, int64_t k, float* scratch,
                      int64_t groups) {
  if (count <= 3 * groups) return kth_score(scores, count, k, k / 8);
  const Floats none = broadcast(kInfinity);
  for (int64_t group = 0; group < groups; group += kWidth) {
    Floats least[4] = {none, none, none, none};
    int64_t i = group;
    for (; i + 3 * groups < count; i += 4 * groups)
      for (int j = 0; j < 4; ++j) least[j] = lesser(load(scores + i + j * groups), least[j]);
    for (; i < count; i += groups) least[0] = lesser(load(scores + i), least[0]);
    store(scratch + group, lesser(lesser(least[0], least[1]), lesser(least[2], least[3])));
  }
  return kth_score(scratch, groups, k, k / 8);
}

}  // namespace nk::neighbours
