// Index spaces with two sets of strides, and their division into blocks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "cpu/rounding.h"

namespace nk {

// The length of equal blocks that cover `size`: a multiple of `unit`, and about `limit` at most.
constexpr int64_t even_block(int64_t size, int64_t limit, int64_t unit = 1) {
  return round_up(ceil_div(size, ceil_div(size, limit)), unit);
}

// An axis of a copy: its strides in the source and in the target, in elements.
struct Axis {
  int64_t size, from, to;
};

// Axes from the outermost to the innermost. None is empty, and those of size 1 are left out.
class Axes {
 public:
  Axes() {}
  Axes(std::initializer_list<Axis> axes) {
    for (const Axis& axis : axes) add(axis);
  }
  Axes(const Axes& other) { add(other); }
  Axes& operator=(const Axes& other) {
    count_ = other.count_, volume_ = other.volume_;
    std::copy_n(other.axes_, count_, axes_);
    return *this;
  }

  int count() const { return count_; }
  int64_t volume() const { return volume_; }
  const Axis& operator[](int i) const { return axes_[i]; }
  const Axis* begin() const { return axes_; }
  const Axis* end() const { return axes_ + count_; }

  Axes& add(const Axis& axis) {
    if (axis.size != 1) axes_[count_++] = axis;
    volume_ *= axis.size;
    return *this;
  }
  Axes& add(const Axes& inner) {
    for (const Axis& axis : inner) add(axis);
    return *this;
  }

  // Whether `side` runs through consecutive elements.
  bool dense(int64_t Axis::* side) const {
    int64_t expected = 1;
    for (int i = count_; i-- > 0; expected *= axes_[i].size)
      if (axes_[i].*side != expected) return false;
    return true;
  }

  // With `side` made row-major, in steps of `unit`.
  Axes packed(int64_t Axis::* side, int64_t unit = 1) const {
    Axes result = *this;
    for (int i = count_; i-- > 0; unit *= axes_[i].size) result.axes_[i].*side = unit;
    return result;
  }

  Axes reversed_roles() const {
    Axes result;
    for (const Axis& axis : *this) result.add({axis.size, axis.to, axis.from});
    return result;
  }

  // In the memory order of `side`, with its broadcast axes outermost.
  Axes sorted(int64_t Axis::* side) const {
    Axes result = *this;
    const auto rank = [&](const Axis& axis) { return static_cast<uint64_t>(axis.*side) - 1; };
    for (int i = 1; i < count_; ++i)
      for (Axis* axis = result.axes_ + i; axis > result.axes_ && rank(axis[-1]) < rank(*axis);
           --axis)
        std::swap(axis[-1], *axis);
    return result;
  }

  // With neighbours joined wherever both sides allow.
  Axes merged() const {
    Axes result;
    for (const Axis& axis : *this) {
      Axis* outer = result.count_ ? &result.axes_[result.count_ - 1] : nullptr;
      if (outer && outer->from == axis.from * axis.size && outer->to == axis.to * axis.size)
        *outer = {outer->size * axis.size, axis.from, axis.to};
      else
        result.add(axis);
    }
    result.volume_ = volume_;
    return result;
  }

  // The source offset of every index, in row-major order.
  std::vector<int64_t> offsets() const {
    std::vector<int64_t> table(volume());
    int64_t filled = 1;
    for (int i = count_; i-- > 0; filled *= axes_[i].size)
      for (int64_t k = 1; k < axes_[i].size; ++k)
        for (int64_t j = 0; j < filled; ++j) table[k * filled + j] = table[j] + k * axes_[i].from;
    return table;
  }

 private:
  int count_ = 0;
  int64_t volume_ = 1;
  Axis axes_[64];  // a tensor with more axes above size 1 would have over 2^64 elements
};

// A run of consecutive row-major indices that is itself a strided block.
struct Box {
  int64_t first = 0, from = 0, to = 0;  // its first index, and that index's offsets
  Axes axes;
};

// Cuts an index space into boxes of about `limit` indices at most. The cuts depend on sizes alone.
class Boxes {
 public:
  Boxes(const Axes& axes, int64_t limit) : axes_(axes), cut_(axes.count() - 1) {
    while (cut_ >= 0 && inner_ * axes[cut_].size <= limit) inner_ *= axes[cut_--].size;
    if (cut_ < 0) return;
    const int64_t most = limit / inner_;
    length_ = even_block(axes[cut_].size, most, most >= 4 * kWholeVectors ? kWholeVectors : 1);
    count_ = cuts_ = ceil_div(axes[cut_].size, length_);
    for (int i = 0; i < cut_; ++i) count_ *= axes[i].size;
  }

  int64_t count() const { return count_; }
  int64_t largest() const { return length_ * inner_; }

  Box operator[](int64_t index) const {
    Box box;
    if (cut_ >= 0) {
      const Axis& cut = axes_[cut_];
      const int64_t start = index % cuts_ * length_;
      int64_t outer = index / cuts_;
      box.first = (outer * cut.size + start) * inner_;
      box.from = start * cut.from, box.to = start * cut.to;
      for (int i = cut_; i-- > 0; outer /= axes_[i].size) {
        box.from += outer % axes_[i].size * axes_[i].from;
        box.to += outer % axes_[i].size * axes_[i].to;
      }
      box.axes.add({std::min(length_, cut.size - start), cut.from, cut.to});
    }
    for (int i = cut_ + 1; i < axes_.count(); ++i) box.axes.add(axes_[i]);
    return box;
  }

 private:
  static constexpr int64_t kWholeVectors = 16;
  Axes axes_;
  int cut_;  // the axes inside it stay whole
  int64_t inner_ = 1, length_ = 1, cuts_ = 1, count_ = 1;
};

}  // namespace nk
