// The exact value of each metric, in float64. An inner product is negated, so that the lowest value
// is always the best.
#pragma once

#include "cpu/neighbours/problem.h"

namespace nk::neighbours {

// Features are summed in runs of this length, each in one fixed order, so a value depends on
// nothing but its two rows.
constexpr int64_t kRun = 1024;

// The sums over the features of one query x and some rows y.
struct Sums {
  double* pairs;      // Σ (x - y)² for Euclidean distances, and otherwise Σ x·y
  double* squares;    // Σ y², for cosine
  double own_square;  // Σ x², for cosine
};

// Adds the run of features from `begin` on to `sums`, or starts them if that is the first run.
void add_run(const Problem& problem, int64_t query, const int32_t* ids, int64_t count,
             int64_t begin, Sums& sums);

// Turns complete sums into values. It drops the pairs that have an unusable row, from `ids` too,
// and returns how many are left.
template <class Real>
int64_t finish_sums(const Problem& problem, int64_t query, int32_t* ids, int64_t count,
                    const Sums& sums, Real* values);

}  // namespace nk::neighbours
