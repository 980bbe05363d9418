// Page faults cost more than most kernels here, so scratch memory is reused.
#pragma once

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

class ScratchBytes {
 public:
  explicit ScratchBytes(size_t bytes) {
    if (!spare().empty()) {
      block_ = std::move(spare().back());
      spare().pop_back();
    }
    if (block_.bytes < bytes) {
      block_.data.reset(::operator new(bytes, kAlignment));
      block_.bytes = bytes;
      expect_full_write(data(), bytes);
    }
  }
  ~ScratchBytes() {
    if (block_.bytes <= kLargestKept) spare().push_back(std::move(block_));
  }

  void* data() const { return block_.data.get(); }

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr size_t kLargestKept = 0;  // a reused block would hide an overrun
#else
  static constexpr size_t kLargestKept = 8 << 20;
#endif
  static constexpr std::align_val_t kAlignment{64};

  struct Release {
    void operator()(void* data) const { ::operator delete(data, kAlignment); }
  };
  struct Block {
    std::unique_ptr<void, Release> data;
    size_t bytes = 0;
  };
  static std::vector<Block>& spare() {
    thread_local std::vector<Block> blocks;
    return blocks;
  }

  Block block_;
};

// Uninitialised, cache-aligned elements for the length of a scope.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : bytes_(checked(count) * sizeof(T)) {}
  T* get() const { return static_cast<T*>(bytes_.data()); }

 private:
  static size_t checked(int64_t count) {
    if (count >> 48) throw std::bad_alloc();
    return count;
  }
  ScratchBytes bytes_;
};

}  // namespace nk
