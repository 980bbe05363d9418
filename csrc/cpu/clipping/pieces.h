// A list of [B, ...] tensors cut into cache-sized pieces, and the one loop that reads them.
#pragma once

#include "cpu/clipping/copy.h"
#include "cpu/clipping/kernels.h"

namespace nk {

// The same run of elements, in memory order, of every sample of one tensor.
struct Piece {
  size_t tensor;
  int64_t box;
  Data data;  // of sample 0
  int64_t sample_stride, count;
  bool dense;
  int64_t sums_at;  // where its sums start, in bytes, among those of all pieces

  int64_t sums_bytes() const { return round_up(count * std::max(data.width(), 4), 64); }
};

// Samples to add to `sums`, which are of the piece's accumulator type, as weights[i]·sample.
struct Addition {
  int64_t first = 0, count = 0;
  const double* weights = nullptr;
  void* sums = nullptr;
};

// Samples whose squared norm to add to squares[i].
struct Measurement {
  int64_t first = 0, count = 0;
  double* squares = nullptr;
};

class Pieces {
 public:
  static constexpr int kStreams = 4;  // samples read side by side

  explicit Pieces(const Views& grads);

  int64_t count() const { return pieces_.size(); }
  const Piece& operator[](int64_t i) const { return pieces_[i]; }
  int64_t samples() const { return grads_[0].shape[0]; }
  int64_t sample_elements() const { return elements_; }
  int64_t sums_bytes() const { return sums_bytes_; }
  bool all_dense() const {
    return std::all_of(pieces_.begin(), pieces_.end(), [](const Piece& p) { return p.dense; });
  }

  // In memory order. `from` addresses a sample of the tensor, and `to` a contiguous result.
  Axes axes(size_t tensor) const { return axes_of(grads_[tensor], 1).sorted(&Axis::from).merged(); }
  Box box(const Piece& piece) const { return boxes(piece.tensor)[piece.box]; }

  // Both in one loop, so that cached samples are added while others arrive from memory.
  void sweep(const Piece& piece, Addition add, Measurement measure) const;

 private:
  Boxes boxes(size_t tensor) const;

  const Views& grads_;
  std::vector<Piece> pieces_;
  int64_t elements_ = 0, sums_bytes_ = 0;
};

}  // namespace nk
