// A list of [B, ...] tensors cut into cache-sized chunks, and the loops that read them.
#pragma once

#include "cpu/clipping/copy.h"
#include "cpu/clipping/kernels.h"

namespace nk {

// The same run of elements, in memory order, of every sample of one tensor.
struct Chunk {
  size_t tensor;
  int64_t box;
  Data data;  // of sample 0
  int64_t sample_stride, count;
  bool dense;
  int64_t sums_at;  // where its sums start, in bytes, among those of all chunks

  int64_t sums_bytes() const { return round_up(count * std::max(data.width(), 4), 64); }
};

struct SampleRange {
  int64_t first, count;
};

class Chunks {
 public:
  static constexpr int kStreams = 4;  // samples read side by side

  // A small tensor is cut into up to `cuts` chunks, for the sake of threads.
  explicit Chunks(const Views& grads, int64_t cuts = 1);

  int64_t count() const { return chunks_.size(); }
  const Chunk& operator[](int64_t i) const { return chunks_[i]; }
  int64_t samples() const { return grads_[0].shape[0]; }
  int64_t sample_elements() const { return elements_; }
  int64_t sums_bytes() const { return sums_bytes_; }
  bool all_dense() const { return all_dense_; }
  bool any_float64() const { return any_float64_; }

  // In memory order. `from` addresses a sample of the tensor, and `to` a contiguous result.
  Axes axes(size_t tensor) const { return axes_of(grads_[tensor], 1).sorted(&Axis::from).merged(); }
  Box box(const Chunk& chunk) const { return boxes(chunk.tensor)[chunk.box]; }

  // sums += Σ weights[i]·(sample i of the range). `sums` has the chunk's accumulator type.
  void add(const Chunk& chunk, SampleRange range, const double* weights, void* sums) const;
  // squares[i] += ‖sample i of the range‖².
  void measure(const Chunk& chunk, SampleRange range, double* squares) const;

 private:
  Boxes boxes(size_t tensor) const;

  const Views& grads_;
  std::vector<Chunk> chunks_;
  int64_t cuts_, elements_ = 0, sums_bytes_ = 0;
  bool all_dense_ = true, any_float64_ = false;
};

}  // namespace nk
