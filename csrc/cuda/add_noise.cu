#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/add_noise.h"
#include "philox.h"

namespace nk::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = philox::kBlock / philox::kLanes;
constexpr int kPerBlock = kThreads * kPerThread;
constexpr int kTableRows = 448;  // a kernel may have 32,764 bytes of parameters

// Passed by value: a table in device memory would need a copy that a CUDA graph cannot own.
struct Table {
  int rows;
  unsigned end_block[kTableRows];
  NoiseTarget targets[kTableRows];
};

template <class T, class Acc>
__host__ __device__ void update(const NoiseTarget& target, int64_t thread, NoiseSource source) {
  const int64_t block = thread / philox::kLanes, lane = thread % philox::kLanes;
  const int64_t first = block * philox::kBlock + lane - target.offset % philox::kBlock;
  const Acc scale = target.scale, std = Acc(target.std) * (source.strength ? *source.strength : 1);
  if (first >= target.count || (std == 0 && scale == 1)) return;

  // All the loads are issued first, so that they are in flight while the noise is drawn.
  T* elements[kPerThread];
  Acc values[kPerThread];
  for (int i = 0; i < kPerThread; ++i) {
    int64_t index = first + i * philox::kLanes;
    const bool inside = index >= 0 && index < target.count;
    if (target.rows > 1) {
      const int64_t row = index / target.columns, column = index % target.columns;
      index = (row - row % target.rows) * target.columns + column * target.rows + row % target.rows;
    }
    elements[i] = inside ? static_cast<T*>(target.data) + index : nullptr;
  }
  for (int i = 0; i < kPerThread; ++i) values[i] = elements[i] ? Acc(*elements[i]) : 0;

  float z[kPerThread] = {};
  if (std != 0) {
    const int64_t counter = target.offset / philox::kBlock * philox::kLanes + thread;
    philox::normals(counter, source.state[0], source.state[1], z);
  }
  for (int i = 0; i < kPerThread; ++i)
    if (elements[i]) *elements[i] = T(scale * values[i] + std * z[i]);
}

__host__ __device__ void run_thread(const Table& table, unsigned block, unsigned thread,
                                    NoiseSource source) {
  int row = 0;
  for (int last = table.rows - 1; row < last;) {
    const int middle = (row + last) / 2;
    if (block < table.end_block[middle]) {
      last = middle;
    } else {
      row = middle + 1;
    }
  }
  const NoiseTarget& target = table.targets[row];
  const int64_t index = int64_t{block - (row ? table.end_block[row - 1] : 0)} * kThreads + thread;
  switch (target.dtype) {
    case DType::kFloat32:
      return update<float, float>(target, index, source);
    case DType::kFloat64:
      return update<double, double>(target, index, source);
    case DType::kBFloat16:
      return update<__nv_bfloat16, float>(target, index, source);
    case DType::kFloat16:
      return update<__half, float>(target, index, source);
  }
}

__global__ void __launch_bounds__(kThreads)
    add_noise_kernel(const __grid_constant__ Table table, NoiseSource source) {
  run_thread(table, blockIdx.x, threadIdx.x, source);
}

// Calls launch(table, blocks) until every target has been in a table.
template <class Launch>
void for_each_table(const std::vector<NoiseTarget>& targets, Launch launch) {
  Table table;
  for (auto target = targets.begin(); target != targets.end();) {
    unsigned blocks = 0;
    for (table.rows = 0; table.rows < kTableRows && target != targets.end(); ++target) {
      blocks += (target->offset % philox::kBlock + target->count + kPerBlock - 1) / kPerBlock;
      table.end_block[table.rows] = blocks;
      table.targets[table.rows++] = *target;
    }
    if (blocks) launch(table, blocks);
  }
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

void add_noise(const std::vector<NoiseTarget>& targets, NoiseSource source, int device,
               void* stream) {
  check(cudaSetDevice(device));
  for_each_table(targets, [&](const Table& table, unsigned blocks) {
    add_noise_kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(table, source);
    check(cudaGetLastError());
  });
}

void add_noise_on_host(const std::vector<NoiseTarget>& targets, NoiseSource source) {
  for_each_table(targets, [&](const Table& table, unsigned blocks) {
    for (unsigned block = 0; block < blocks; ++block)
      for (unsigned thread = 0; thread < kThreads; ++thread)
        run_thread(table, block, thread, source);
  });
}

const char* obstacle(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, add_noise_kernel);
  cudaGetLastError();  // so that a later launch on another device does not report it
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace nk::cuda
