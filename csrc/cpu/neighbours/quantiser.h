// The coordinates that scores are computed in, and the bound on a score's error.
#pragma once

#include <cmath>

#include "cpu/neighbours/problem.h"

namespace nk::neighbours {

// A point x has the coordinates x * scale - origin, which are near 1 for typical points. Both
// are guessed from a few rows: a poor guess weakens the filter, but never changes a result.
struct Quantiser {
  // Coordinates are clamped to this, so that squares stay finite. Clamping shortens distances, so
  // a score still bounds a distance from below.
  static constexpr float kExtent = 0x1p40f;

  // Under cosine, x is the row at unit length.
  Quantiser(const Points& points, Metric metric);
  // The same for a search's reference, unless all its rows are small whole numbers; see
  // `tie_break`.
  explicit Quantiser(const Problem& problem);
  // For points that are coordinates already.
  explicit Quantiser(int64_t width);

  // The distance in coordinates between two points whose exact value is `value`.
  float distance(double value) const {
    double length = unit ? std::sqrt(2 * value) : value;
    if (tie_break) length = std::sqrt(length * length + 1);
    return static_cast<float>(std::min<double>(length * scale, kExtent));
  }

  // Small whole numbers, such as one-hot rows, are stored exactly. Their squared distances are
  // whole too, and many tie. So each row's index times this is added to its squared norm, less than
  // 1/4 in all, and the scores then order the ties as the results do. It is zero for any other
  // points.
  float tie_break = 0;
  bool unit;
  double scale;           // a power of two
  Buffer<double> origin;  // exact in the input's accumulator type, and zero-padded
  float resolution;       // the least distance that the results can hold
  float reach;            // beyond this, points may be clamped or distances may overflow
};

// What is known of the true distance d in those coordinates, given a score s of a query whose norm
// is r:
//   sqrt(s - floor) / growth - slack <= d <= (sqrt(s + floor) + slack) * growth
// docs/search-internals.md derives it.
class Bound {
 public:
  // A point is stored within `relative` times its norm, plus `absolute`, of where it is. A score is
  // within `rounding` times the sum of the two squared norms of the stored points' squared
  // distance.
  struct Error {
    float relative, absolute, rounding;
  };

  Bound(const Quantiser& quantiser, Error error, float squared_norm) {
    const float norm = (std::sqrt(squared_norm) + error.absolute) * (1.01f + error.rounding);
    // The last term covers this class's own arithmetic and ties between rounded distances.
    growth_ = 1 / (1 - error.relative - 2 * error.rounding - 0x1p-19f);
    slack_ = 2 * (error.relative * norm + error.absolute) + quantiser.resolution;
    floor_ = error.rounding < 0.01f ? 3 * error.rounding * norm * norm : kInfinity;
    reach_ = quantiser.reach - norm;
  }

  // No point that is within `distance`, or ties with it, has a higher score.
  float highest_score(float distance) const {
    const float stretched = (distance + slack_) * growth_;
    return distance < reach_ ? stretched * stretched + floor_ : kInfinity;
  }

  // No point with at most this score is farther away, unless the result is beyond reach.
  float farthest(float score) const {
    return (std::sqrt(std::max(score, 0.f) + floor_) + slack_) * growth_;
  }

 private:
  float growth_, slack_, floor_, reach_;
};

}  // namespace nk::neighbours
