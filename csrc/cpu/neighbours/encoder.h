// Rows in the quantiser's coordinates as float32, and their projections on a few directions.
#pragma once

#include "cpu/clipping/block.h"
#include "cpu/neighbours/lanes.h"
#include "cpu/neighbours/quantiser.h"

namespace nk::neighbours {

// The directions that the points mostly vary in. Any orthonormal ones give exact results.
struct Basis {
  // From a contiguous [features, directions] tensor of float32.
  explicit Basis(const View& view);

  // What a float32 projection is off by, for each unit of the row's length.
  double error() const { return (width + 8) * 0x1p-24 * std::sqrt(size); }

  int64_t width, size;
  Block<float> columns;
};

class Encoder {
 public:
  static constexpr int64_t kMostRows = 24;
  // Keeps steps and their products normal numbers.
  static constexpr float kLeastLength = 0x1p-35f;

  struct Row {
    enum { kUnusable, kWild, kPlain } kind;  // a wild row is too long for float32 products
    double square, along_origin;             // |x|² and x·origin, in coordinates
    float length, remainder;                 // at least |x|, and its part outside the basis
    double factor;                           // that the row was multiplied by
  };

  // `basis` may be null. It reads `most` rows at a time.
  Encoder(const Quantiser& quantiser, Metric metric, const Basis* basis, int64_t width,
          int64_t most);

  // If `length` is not zero, each row is scaled to that length instead of by the quantiser's scale.
  void read(const Points& points, int64_t first, int64_t count, double length = 0);

  // Both are followed by zeros up to a multiple of 2 * kWidth, and are all zero unless kPlain.
  const float* coordinates(int64_t i) const { return coordinates_ + i * room_; }
  const float* projection(int64_t i) const { return projections_ + i * head_room_; }
  const Row& row(int64_t i) const { return rows_[i]; }

 private:
  Row read_one(const Points& points, int64_t index, double length, float* target);

  const Quantiser& quantiser_;
  const Metric metric_;
  const Basis* basis_;
  const int64_t width_, most_, room_, head_room_;
  Buffer<double> wide_;
  Buffer<float> coordinates_, projections_;
  Buffer<int64_t> offsets_;  // of each row and then of each feature, for `multiply`
  Row rows_[kMostRows];
};

// Writes the nearest multiples of `step`, and returns the length of the error. `width` is a
// multiple of kWidth.
template <class Code>
float round_row(const float* x, int64_t width, float step, Code* codes) {
  const float inverse = 1 / step;
  Floats squares{};
  for (int64_t i = 0; i < width; i += kWidth) {
    const Floats v = load(x + i), levels = (v * inverse + 0x1.8p23f) - 0x1.8p23f;
    store_narrow(codes + i, __builtin_convertvector(levels, Ints));
    squares += (v - levels * step) * (v - levels * step);
  }
  return std::sqrt(sum_lanes(squares)) * (1.001f + width * 0x1p-24f) + Encoder::kLeastLength;
}

}  // namespace nk::neighbours
