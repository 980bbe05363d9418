// Working memory. Page faults cost more than most kernels here, so each thread keeps the large
// blocks that it has finished with, and uses them again.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace nk {

// Asks for huge pages behind a large buffer that is about to be written in full.
inline void expect_full_write([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t last = (address + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

class RawBuffer {
 public:
  explicit RawBuffer(size_t size) {
    if (is_kept(size)) {
      std::vector<Block>& blocks = spare();
      const auto fit = std::find_if(blocks.rbegin(), blocks.rend(), [&](const Block& block) {
        return block.size >= size && block.size <= 2 * size;
      });
      if (fit != blocks.rend()) {
        block_ = std::move(*fit);
        blocks.erase(fit.base() - 1);
        return;
      }
    }
    // Aligned `new` would take a tenth of a small search.
    block_ = {std::unique_ptr<char[]>(new char[size + kSlack]), size};
    expect_full_write(data(), size);
  }
  RawBuffer(RawBuffer&&) = default;

  ~RawBuffer() {
    if (!block_.start || !is_kept(block_.size)) return;
    std::vector<Block>& blocks = spare();
    blocks.push_back(std::move(block_));
    size_t total = 0;
    const auto excess = std::find_if(blocks.rbegin(), blocks.rend(), [&](const Block& block) {
      return (total += block.size) > kMostKept;
    });
    blocks.erase(blocks.begin(), excess.base());
  }

  void* data() const { return block_.start.get() + (-uintptr_t(block_.start.get()) & kSlack); }

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr size_t kSlack = 0, kMostKept = 0;  // either would hide an overrun
#else
  static constexpr size_t kSlack = 63, kMostKept = 32 << 20;
#endif

  struct Block {
    std::unique_ptr<char[]> start;
    size_t size = 0;
  };

  static bool is_kept(size_t size) { return size >= 16 << 10 && size <= kMostKept / 2; }
  static std::vector<Block>& spare() {
    thread_local std::vector<Block> blocks;  // the oldest first
    return blocks;
  }

  Block block_;
};

// Uninitialised elements that start on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count)
      : bytes_(checked(count) * sizeof(T)), data_(static_cast<T*>(bytes_.data())) {}
  T* get() const { return data_; }
  operator T*() const { return data_; }

 private:
  static size_t checked(int64_t count) {
    if (count >> 48) throw std::bad_alloc();
    return count;
  }
  RawBuffer bytes_;
  T* data_;
};

}  // namespace nk
