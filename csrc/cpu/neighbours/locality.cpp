// Cuts the rows in two across the direction that they spread most in, again and again.
#include "cpu/neighbours/locality.h"

#include <algorithm>
#include <numeric>

#include "cpu/neighbours/lanes.h"
#include "cpu/threads.h"

namespace nk::neighbours {
namespace {

constexpr int kMostFeatures = 32, kVectors = kMostFeatures / kWidth, kSamples = 48;
constexpr int64_t kLeaf = 32;

struct Entry {
  float key;
  int32_t id;
};
using Vector = std::array<Floats, kVectors>;

NK_INLINE float dot(const Vector& a, const Vector& b) {
  Floats sum{};
  for (int i = 0; i < kVectors; ++i) sum += a[i] * b[i];
  return sum_lanes(sum);
}

class Cutter {
 public:
  Cutter(const float* rows, int64_t ld) : rows_(rows), ld_(ld) {}

  // Returns where the second part begins: at the mean, which tends to fall between clusters, unless
  // that would leave a part very small.
  Entry* cut(Entry* begin, Entry* end) const {
    const int64_t count = end - begin;
    Vector samples[kSamples], mean{};
    for (int s = 0; s < kSamples; ++s) {
      samples[s] = row(begin[count * s / kSamples].id);
      for (int i = 0; i < kVectors; ++i) mean[i] += samples[s][i] / kSamples;
    }
    for (Vector& sample : samples)
      for (int i = 0; i < kVectors; ++i) sample[i] -= mean[i];
    Vector direction = samples[0];
    for (int round = 0; round < 4; ++round) {  // of power iteration
      Vector next{};
      for (const Vector& sample : samples) {
        const float side = dot(sample, direction) < 0 ? -1 : 1;
        for (int i = 0; i < kVectors; ++i) next[i] += sample[i] * side;
      }
      direction = next;
    }
    for (Entry* entry = begin; entry != end; ++entry) entry->key = dot(row(entry->id), direction);
    const float centre = dot(mean, direction);
    Entry* middle = std::partition(begin, end, [&](const Entry& e) { return e.key < centre; });
    if (std::min(middle - begin, end - middle) >= count / 8) return middle;
    middle = begin + count / 2;
    std::nth_element(begin, middle, end,
                     [](const Entry& a, const Entry& b) { return a.key < b.key; });
    return middle;
  }

 private:
  NK_INLINE Vector row(int64_t id) const {
    Vector v{};
    for (int i = 0; i < kVectors && i * kWidth < ld_; ++i)
      v[i] = load(rows_ + id * ld_ + i * kWidth);
    return v;
  }

  const float* rows_;
  int64_t ld_;
};

}  // namespace

std::vector<int32_t> order_by_locality(const float* rows, int64_t count, int64_t ld, int workers) {
  std::vector<Entry> entries(count);
  for (int32_t id = 0; id < count; ++id) entries[id].id = id;
  const Cutter cutter(rows, ld);
  using Part = std::pair<Entry*, Entry*>;
  std::vector<Part> parts{{entries.data(), entries.data() + count}};
  const auto is_leaf = [](const Part& part) { return part.second - part.first <= kLeaf; };
  while (parts.erase(std::remove_if(parts.begin(), parts.end(), is_leaf), parts.end()),
         !parts.empty()) {
    const size_t size = parts.size();
    parts.resize(2 * size);
    parallel_tasks(size, workers, [&](int64_t i, int) {
      const auto [begin, end] = parts[i];
      Entry* middle = cutter.cut(begin, end);
      parts[i] = {begin, middle}, parts[size + i] = {middle, end};
    });
  }
  std::vector<int32_t> order(count);
  std::transform(entries.begin(), entries.end(), order.begin(),
                 [](const Entry& e) { return e.id; });
  return order;
}

}  // namespace nk::neighbours
