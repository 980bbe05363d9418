// The filter: for each query, the points whose scores cannot rule them out. Candidates are appended
// unsorted and thinned when their list is full, which costs far less than a heap.
#pragma once

#include "cpu/neighbours/lanes.h"
#include "cpu/neighbours/quantiser.h"
#include "cpu/neighbours/refiner.h"

namespace nk::neighbours {

class Shortlists {
 public:
  Shortlists(const Problem& problem, const Quantiser& quantiser, Bound::Error error, int64_t slots);

  static int64_t capacity(const Problem& problem);

  // Gives `slot` to a query, whose quantised squared norm is NaN if it is not finite.
  void start(int64_t slot, int64_t query, float squared_norm);

  // Offers `count` scores, a multiple of 2 * kWidth, of the points `first` + i, or `ids`[i] if
  // given.
  void sift(int64_t slot, const float* scores, int64_t count, int32_t first, const int32_t* ids,
            Refiner& refiner);

  // The same for an empty list. Seeing many scores at once gives a tight limit at little cost.
  void seed(int64_t slot, const float* scores, int64_t count, int32_t first, const int32_t* ids,
            Refiner& refiner);

  NK_INLINE void offer(int64_t slot, float score, int32_t id, Refiner& refiner) {
    int32_t count = counts_[slot];
    scores_[slot * ld_ + count] = score;
    ids_[slot * ld_ + count] = id;
    counts_[slot] = count += score <= limits_[slot];
    if (__builtin_expect(count >= capacity_, 0)) make_room(slot, refiner);
  }

  // Notes that k of the query's points, listed or not, have at most this score.
  void limit_to(int64_t slot, float score) {
    lower_limit(slot, owners_[slot].bound.farthest(score));
  }

  // Brings the limit down to what the list so far allows.
  void tighten(int64_t slot) {
    if (counts_[slot] > k_ + k_ / 8) thin(slot, k_ / 16);
  }

  // Hands the survivors of slots [begin, end) to the exact stage.
  void finish(int64_t begin, int64_t end, Refiner& refiner);

  // The highest score that can still matter to each slot.
  float* limits() const { return limits_; }

 private:
  struct Owner {
    int64_t query;
    Bound bound;
  };

  Candidates candidates(int64_t slot) const {
    return {owners_[slot].query, ids_ + slot * ld_, counts_[slot]};
  }
  void lower_limit(int64_t slot, float distance);
  void thin(int64_t slot, int64_t surplus);
  void make_room(int64_t slot, Refiner& refiner);

  const Quantiser& quantiser_;
  const Bound::Error error_;
  const int64_t k_, width_, capacity_, ld_;
  Buffer<Owner> owners_;
  Buffer<float> limits_, scores_;
  Buffer<int32_t> counts_, ids_;
};

}  // namespace nk::neighbours
