// A worker's scores of kTileRows queries against a block of points: all that is ever held of the
// distance matrix.
#pragma once

#include "cpu/neighbours/panels.h"

namespace nk::neighbours {

class ScoreTile {
 public:
  static constexpr int64_t kMostColumns = 1 << 15;

  ScoreTile(int64_t most_columns, int64_t most_scanned)
      : ld_(round_up(most_columns, 64) + 16),  // rows a power of two apart would share cache sets
        scores_(kTileRows * ld_),
        masks_(kTileRows * ceil_div(most_scanned, kWord) + 1),
        starts_(kTileRows * ceil_div(most_scanned, kWord) + 1),
        hits_(kTileRows * round_up(most_scanned, kWord) + kUnrolled) {}

  void score(const Panels& rows, int64_t row, const Panels& columns, int64_t begin, int64_t end) {
    columns_ = round_up(end - begin, kTileColumns);
    rows.score(row, columns, begin, begin + columns_, scores_, ld_);
  }

  int64_t columns() const { return columns_; }
  float* row(int64_t index) const { return scores_ + index * ld_; }

  // Calls visit(row, column, score) for each score of the first `rows` rows that is at most
  // limit(row, column), a vector. Hits fall at random, so it lists them before it branches on them.
  template <class Limit, class Visit>
  NK_INLINE void scan(int64_t rows, Limit limit, Visit visit) {
    const int64_t columns = columns_, ld = ld_;
    uint64_t* __restrict masks = masks_;
    uint32_t* __restrict starts = starts_;
    int64_t words = 0;
    for (int64_t i = 0; i < rows; ++i) {
      const float* scores = row(i);
      const auto row_limit = limit(i);
      const auto note = [&](int64_t first, int64_t size) __attribute__((always_inline)) {
        uint64_t mask = 0;
        for (int64_t j = 0; j < size; j += kWidth)
          mask |= uint64_t{at_most(load(scores + first + j), row_limit(first + j))} << j;
        masks[words] = mask, starts[words] = static_cast<uint32_t>(i * kMostColumns + first);
        words += mask != 0;
      };
      int64_t first = 0;
      for (; first + kWord <= columns; first += kWord) note(first, kWord);
      if (first < columns) note(first, columns - first);
    }

    uint32_t* end = hits_;
    for (int64_t word = 0; word < words; ++word) {
      uint64_t mask = masks[word];
      const uint32_t start = starts[word];
      do {
        for (int i = 0; i < kUnrolled; ++i, mask &= mask - 1) {
          *end = start + __builtin_ctzll(mask | uint64_t{1} << 63);
          end += mask != 0;
        }
      } while (mask);
    }

    const float* scores = scores_;
    for (const uint32_t* hit = hits_; hit != end; ++hit) {
      const int64_t i = *hit / kMostColumns, j = *hit % kMostColumns;
      visit(i, j, scores[i * ld + j]);
    }
  }

 private:
  static constexpr int64_t kWord = 64;
  static constexpr int kUnrolled = 4;

  int64_t ld_, columns_ = 0;
  Buffer<float> scores_;
  Buffer<uint64_t> masks_;
  Buffer<uint32_t> starts_, hits_;
};

}  // namespace nk::neighbours
