// t = scale·t + std·z for all of a model's gradients in one launch.
#pragma once

#include <cstdint>
#include <vector>

namespace nk::cuda {

enum class DType : int32_t { kFloat32, kFloat64, kBFloat16, kFloat16 };

// A dense tensor. Logically it is [..., rows, columns]; in memory those two axes are swapped.
struct NoiseTarget {
  void* data;
  DType dtype;
  int64_t count, rows, columns;
  int64_t offset;  // of its first element in the Gaussian stream
  double scale, std;
};

// Both are on the device, so that a replayed CUDA graph reads their new values.
struct NoiseSource {
  const int64_t* state;   // (seed, step)
  const float* strength;  // multiplies every std; null for 1
};

// Enqueues the work on `stream` of `device`.
void add_noise(const std::vector<NoiseTarget>& targets, NoiseSource source, int device,
               void* stream);

// Runs the same threads one after another on host memory, so that they can be tested anywhere.
void add_noise_on_host(const std::vector<NoiseTarget>& targets, NoiseSource source);

// Why the kernel cannot run on `device`, or null if it can.
const char* obstacle(int device);

}  // namespace nk::cuda
