#pragma once

#include <cstdint>
#include <vector>

namespace nk::neighbours {

// An order of `count` finite rows in which near rows tend to stand near each other. Each row has
// `ld` floats, a multiple of kWidth, with the most telling first.
std::vector<int32_t> order_by_locality(const float* rows, int64_t count, int64_t ld, int workers);

}  // namespace nk::neighbours
