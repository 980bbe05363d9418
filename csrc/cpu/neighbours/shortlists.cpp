#include "cpu/neighbours/shortlists.h"

#include <algorithm>

#include "cpu/neighbours/kth_score.h"

namespace nk::neighbours {

Shortlists::Shortlists(const Problem& problem, const Quantiser& quantiser, Bound::Error error,
                       int64_t slots)
    : quantiser_(quantiser),
      error_(error),
      k_(problem.k),
      width_(problem.queries.width),
      capacity_(capacity(problem) - kWidth),
      ld_(capacity(problem) + kWidth),
      owners_(slots),
      limits_(slots),
      scores_(slots * ld_),
      counts_(slots),
      ids_(slots * ld_) {}

int64_t Shortlists::capacity(const Problem& problem) {
  // The more features, the closer together distances lie, and the more fall within the margin.
  const int64_t wanted = problem.k * std::min<int64_t>(2 + problem.queries.width / 16384, 8);
  return round_up(std::min(wanted, problem.reference.count) + 8, 16) + kWidth;
}

void Shortlists::start(int64_t slot, int64_t query, float squared_norm) {
  new (owners_ + slot) Owner{query, Bound(quantiser_, error_, squared_norm)};
  limits_[slot] = kInfinity;
  counts_[slot] = 0;
}

void Shortlists::lower_limit(int64_t slot, float distance) {
  limits_[slot] = std::min(limits_[slot], owners_[slot].bound.highest_score(distance));
}

void Shortlists::seed(int64_t slot, const float* scores, int64_t count, int32_t first,
                      const int32_t* ids, Refiner& refiner) {
  float* kept = scores_ + slot * ld_;
  // The k-th of the minima of disjoint groups bounds the k-th of all the scores.
  const int64_t groups = capacity_;
  float kth;
  if (count <= 3 * groups) {
    kth = kth_score(scores, count, k_, k_ / 8);
  } else {
    const Floats none = broadcast(kInfinity);
    for (int64_t group = 0; group < groups; group += kWidth) {
      Floats least[4] = {none, none, none, none};
      int64_t i = group;
      for (; i + 3 * groups < count; i += 4 * groups)
        for (int j = 0; j < 4; ++j) least[j] = lesser(load(scores + i + j * groups), least[j]);
      for (; i < count; i += groups) least[0] = lesser(load(scores + i), least[0]);
      store(kept + group, lesser(lesser(least[0], least[1]), lesser(least[2], least[3])));
    }
    kth = kth_score(kept, groups, k_, k_ / 8);
  }
  limit_to(slot, kth);
  sift(slot, scores, count, first, ids, refiner);
}

void Shortlists::sift(int64_t slot, const float* scores, int64_t count, int32_t first,
                      const int32_t* ids, Refiner& refiner) {
  float* kept = scores_ + slot * ld_;
  int32_t* kept_ids = ids_ + slot * ld_;
  const int64_t capacity = capacity_;
  // Most pairs of vectors hold no candidate. Listing the others first avoids a branch on each.
  constexpr int64_t kListed = 256, kPair = 2 * kWidth;
  for (int64_t begin = 0; begin < count; begin += kListed * kPair) {
    Floats limit = broadcast(limits_[slot]);
    int32_t listed[kListed], *last = listed;
    for (int64_t i = begin; i < std::min(count, begin + kListed * kPair); i += kPair) {
      *last = static_cast<int32_t>(i);
      last += (at_most(load(scores + i), limit) | at_most(load(scores + i + kWidth), limit)) != 0;
    }
    int64_t size = counts_[slot];
    for (const int32_t* at = listed; at != last; ++at) {
#pragma GCC unroll 2
      for (const int32_t i : {*at, *at + kWidth}) {
        const Floats v = load(scores + i);
        const uint32_t bits = at_most(v, limit);
        const Ints next = ids ? load_as<Ints>(ids + i) : lane_numbers() + (first + i);
        store_chosen(kept + size, v, bits);
        size += store_chosen(kept_ids + size, next, bits);
        if (__builtin_expect(size >= capacity, 0)) {
          counts_[slot] = static_cast<int32_t>(size);
          make_room(slot, refiner);
          size = counts_[slot], limit = broadcast(limits_[slot]);
        }
      }
    }
    counts_[slot] = static_cast<int32_t>(size);
  }
}

void Shortlists::thin(int64_t slot, int64_t surplus) {
  float* scores = scores_ + slot * ld_;
  int32_t* ids = ids_ + slot * ld_;
  const int64_t count = counts_[slot];
  store(scores + count, broadcast(kNaN));
  limit_to(slot, kth_score(scores, count, k_, surplus));
  counts_[slot] = static_cast<int32_t>(keep_at_most(scores, ids, count, limits_[slot]));
}

void Shortlists::make_room(int64_t slot, Refiner& refiner) {
  thin(slot, k_ / 4);
  if (counts_[slot] < capacity_ - capacity_ / 8) return;
  // The scores cannot tell these points apart.
  const double kth = refiner.merge(candidates(slot));
  lower_limit(slot, quantiser_.distance(kth));
  counts_[slot] = 0;
}

void Shortlists::finish(int64_t begin, int64_t end, Refiner& refiner) {
  Candidates batch[Refiner::kMostTogether];
  while (begin < end) {
    int64_t size = 0;
    for (; size < Refiner::kMostTogether && begin < end; ++begin) {
      // Thinning costs about as much as measuring 600 features.
      if ((counts_[begin] - k_ - k_ / 8) * (width_ + 64) > 600) thin(begin, k_ / 16);
      batch[size++] = candidates(begin);
    }
    refiner.merge(batch, size);
  }
}

}  // namespace nk::neighbours
