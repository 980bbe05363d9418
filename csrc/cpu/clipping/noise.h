#pragma once

#include "cpu/clipping/copy.h"

namespace nk {

// The Gaussian stream of a (seed, step) tensor.
class Noise {
 public:
  explicit Noise(const View& state)
      : seed_(state.as<int64_t>()[0]), step_(state.as<int64_t>()[state.stride[0]]) {}

  // values[i] = scale·values[i] + deviation·z[offset + i], on the calling thread.
  void add(Data values, int64_t count, double scale, double deviation, uint64_t offset) const;

 private:
  uint64_t seed_, step_;
};

}  // namespace nk
