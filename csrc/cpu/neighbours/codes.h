// A reference rounded to int8, whose products with a query bound every metric from below.
//
// In the quantiser's coordinates each metric is a term of the query, plus a term of the point,
// less 2·x·y. Each point keeps the length of its own rounding error, so Cauchy–Schwarz bounds the
// product. Given a basis of a few strong directions, the first pass reads only those coordinates,
// and bounds what is left by the lengths of the two remainders.
#pragma once

#include "cpu/neighbours/encoder.h"

namespace nk::neighbours {

class Codes {
 public:
  // `basis` may be null, and must outlive the codes.
  Codes(const Points& points, Metric metric, const Basis* basis, int workers);

  void search(const Problem& problem, const bool* excluded, int workers) const;

 private:
  class QueryBatch;

  struct Level {
    Level(int64_t capacity, int64_t width)
        : width(width), codes(capacity * width), steps(capacity), errors(capacity) {}

    int64_t width;
    Buffer<int8_t> codes;
    Buffer<float> steps;
    Buffer<float> errors;  // what a product may be off by, for each unit of the query's length
  };

  void encode(const Points& points, int64_t begin, int64_t end);

  const Metric metric_;
  const int64_t width_, capacity_;
  const Quantiser quantiser_;
  const double query_length_;  // which the queries of inner products are scaled to
  const Basis* basis_;
  Level first_;   // [tile of points][pair of features][point][2], of the projections if any
  Level second_;  // [point][feature], only beside projections
  Buffer<float> own_terms_, remainders_;
};

}  // namespace nk::neighbours
