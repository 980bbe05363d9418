// Points rounded to int16 and laid out for the tile kernel, which scores every pair of them.
#pragma once

#include "cpu/neighbours/lanes.h"
#include "cpu/neighbours/quantiser.h"

namespace nk::neighbours {

// A tile's sums take half the registers.
constexpr int kTileRows = kWidth > 8 ? 8 : 4, kTileColumns = 2 * kWidth;

// A panel is kWidth points, one per lane, and a word is two of a point's features. Each chunk of
// the features of each point has its own step, so a wild row or feature coarsens no other.
class Panels {
 public:
  static constexpr int64_t kLongestChunk = 256;

  Panels(int64_t capacity, int64_t width, int64_t chunk = kLongestChunk);

  static Bound::Error error(const Quantiser& quantiser, int64_t width,
                            int64_t chunk = kLongestChunk);

  // Stores points [begin, end) from `slot` on, which is a multiple of kTileColumns, and fills their
  // last tile with points that score NaN, as non-finite ones do.
  void pack(const Points& points, const Quantiser& quantiser, int64_t begin, int64_t end,
            int64_t slot);

  // Squared distances from kTileRows points, from slot `row` on, to the slots [begin, end) of
  // `columns`, which are multiples of kTileColumns.
  void score(int64_t row, const Panels& columns, int64_t begin, int64_t end, float* scores,
             int64_t ld) const;

  // The slots of `columns` that each of kTileRows points has found, in rows that are `ld` apart.
  struct Hits {
    int32_t* slots;
    int64_t ld, counts[kTileRows];
  };

  // Lists the pairs that `score` would put at or below the limit of their row, or of their column
  // if there are such limits. It leaves a tile at the first chunk that rules out all of its pairs.
  void list_near(int64_t row, const Panels& columns, int64_t begin, int64_t end,
                 const float* row_limits, const float* column_limits, Hits& hits) const;

  const float* squared_norms() const { return squared_norms_ + (chunks_ - 1) * capacity_; }

 private:
  template <class T, bool kUnit>
  void pack_panel(const Points& points, const Quantiser& quantiser, int64_t first, int64_t count,
                  int64_t slot);
  template <bool kVnni, bool kFirst>
  void score_chunk(int64_t chunk, int64_t row, const Panels& columns, int64_t begin, int64_t end,
                   float* scores, int64_t ld) const;

  template <bool kVnni, bool kBothEnds>
  void list_near_with(int64_t row, const Panels& columns, int64_t begin, int64_t end,
                      const float* row_limits, const float* column_limits, Hits& hits) const;

  int64_t features(int64_t chunk) const { return std::min(chunk_, width_ - chunk * chunk_); }
  uint32_t* panel(int64_t chunk, int64_t slot) const {
    return words_ + chunk * (chunk_ / 2) * capacity_ + slot * ceil_div(features(chunk), 2);
  }

  int64_t capacity_, width_, chunk_, chunks_;
  Buffer<uint32_t> words_;       // [chunk][panel][pair of features][lane]
  Buffer<float> steps_;          // [chunk][slot]
  Buffer<float> squared_norms_;  // [chunk][slot], of the rounded features up to there
};

}  // namespace nk::neighbours
