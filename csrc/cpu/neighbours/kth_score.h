// Finds a score that about k of a list's scores are at or below. NaN scores do not count.
#pragma once

#include <cstdint>

namespace nk::neighbours {

// A value that at least k of the scores do not exceed, and if ties allow, at most k + surplus;
// infinity if there is none. It reads whole vectors.
float kth_score(const float* scores, int64_t count, int64_t k, int64_t surplus);

}  // namespace nk::neighbours
