// Sorts candidates by (distance, id) with few branches, since each comparison is a coin toss.
#pragma once

#include <algorithm>
#include <numeric>

#include "cpu/neighbours/lanes.h"
#include "cpu/neighbours/problem.h"

namespace nk::neighbours {

template <class Real>
constexpr int kMostFew = std::max(32, 8 * kLanes<Real>);

// Counts, for each candidate, those that come before it.
template <class Real>
void order_few(const Real* distances, const int32_t* ids, int count, uint32_t* order) {
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  using V = Vec<Bits>;
  constexpr int kStep = kLanes<Real>;
  Bits keys[kMostFew<Real> + 2 * kStep];
  for (int i = 0; i < round_up(count, 2 * kStep); i += kStep) {
    const V bits = V(load(distances + i) + 0);  // which makes -0 equal 0
    const V key = bits < 0 ? bits ^ std::numeric_limits<Bits>::max() : bits;
    std::memcpy(keys + i, &key, sizeof key);
  }
  for (int first = 0; first < count; first += 2 * kStep) {
    V own[2], own_ids[2], ranks[2] = {};
    for (int j = 0; j < 2; ++j) {
      const int at = first + j * kStep;
      own[j] = load_as<V>(keys + at);
      own_ids[j] = __builtin_convertvector(load_as<Vec<int32_t, kStep>>(ids + at), V);
    }
    for (int i = 0; i < count; ++i) {
      const V other = broadcast(keys[i]), id = broadcast<Bits>(ids[i]);
      for (int j = 0; j < 2; ++j) {
        // Keys are integers in the order of the distances, so taking 1 off one wins just a tie.
        const V bid = id < own_ids[j] ? other - 1 : other;
        ranks[j] = bid < own[j] ? ranks[j] + 1 : ranks[j];
      }
    }
    const auto places = bit_cast<std::array<Bits, 2 * kStep>>(ranks);
    for (int i = 0; i < std::min(2 * kStep, count - first); ++i) order[places[i]] = first + i;
  }
}

// A radix sort on 16-bit levels between the least and greatest distance, then comparisons within
// each level.
template <class Real>
void order_many(Real* distances, const int32_t* ids, int64_t count, uint32_t* scratch,
                uint32_t* order) {
  using V = Vec<Real>;
  constexpr int kStep = kLanes<Real>;
  uint32_t *levels = scratch, *by_low = levels + count + kStep;
  store(distances + count, broadcast(distances[0]));
  V lows = load(distances), highs = lows;
  for (int64_t i = 0; i < count; i += kStep)
    lows = lesser(lows, load(distances + i)), highs = greater(highs, load(distances + i));
  const Real least = least_lane(lows), scale = 65535 / (greatest_lane(highs) - least);
  for (int64_t i = 0; i < count; i += kStep) {
    const V level = lesser((load(distances + i) - least) * scale, broadcast<Real>(65535));
    const auto whole =
        __builtin_convertvector(scale > 0 && scale < kInfinity ? level : V{}, Vec<int32_t, kStep>);
    std::memcpy(levels + i, &whole, sizeof whole);
  }

  uint32_t low[257] = {}, high[257] = {};
  for (int64_t i = 0; i < count; ++i) ++low[(levels[i] & 255) + 1], ++high[(levels[i] >> 8) + 1];
  std::partial_sum(low, low + 256, low);
  std::partial_sum(high, high + 256, high);
  for (int64_t i = 0; i < count; ++i) by_low[low[levels[i] & 255]++] = i;
  for (int64_t i = 0; i < count; ++i) order[high[levels[by_low[i]] >> 8]++] = by_low[i];

  for (int64_t begin = 0, end; begin + 1 < count; begin = end) {
    for (end = begin + 1; end < count && levels[order[end]] == levels[order[begin]];) ++end;
    if (end - begin > 1)
      std::sort(order + begin, order + end, [&](uint32_t a, uint32_t b) {
        return distances[a] != distances[b] ? distances[a] < distances[b] : ids[a] < ids[b];
      });
  }
}

// Writes the candidates' positions, nearest first. Distances are not NaN, and ids are
// distinct. Both arrays have room for 2 * kWidth more entries, and `scratch` is twice as long.
template <class Real>
void order_candidates(Real* distances, const int32_t* ids, int64_t count, uint32_t* scratch,
                      uint32_t* order) {
  if (count <= kMostFew<Real>)
    order_few(distances, ids, static_cast<int>(count), order);
  else
    order_many(distances, ids, count, scratch, order);
}

}  // namespace nk::neighbours
