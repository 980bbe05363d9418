#include "cpu/neighbours/duplicates.h"

#include <cmath>
#include <utility>

#include "cpu/simd.h"
#include "cpu/threads.h"

namespace nk::neighbours {
namespace {

NK_INLINE uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15;
  return bits ^ bits >> 29;
}

uint64_t hash_row(const Points& points, int64_t index) {
  const char* row = points.bytes(index);
  const int64_t size = points.row_bytes();
  uint64_t lanes[4] = {}, hash = 1;
  int64_t at = 0;
  for (; at + 32 <= size; at += 32)
    for (int i = 0; i < 4; ++i) lanes[i] = mix(lanes[i] + load_as<uint64_t>(row + at + 8 * i));
  for (; at < size; at += 2) hash = mix(hash + load_as<uint16_t>(row + at));
  for (int i = 0; i < 4 && size >= 32; ++i) hash = mix(hash + lanes[i]);
  return mix(hash);
}

// Groups `count` items by their hashes and by `same`, in their order.
template <class Same>
std::vector<Copy> group(const uint64_t* hashes, int64_t count, Same same) {
  uint64_t size = 4;
  while (size < 2 * static_cast<uint64_t>(count)) size *= 2;
  std::vector<int32_t> latest(size, -1);
  std::vector<Copy> copies(count);
  for (int32_t item = 0; item < count; ++item) {
    uint64_t at = hashes[item] & (size - 1);
    while (latest[at] >= 0 && !(hashes[latest[at]] == hashes[item] && same(latest[at], item)))
      at = (at + 1) & (size - 1);
    const int32_t last = std::exchange(latest[at], item);
    copies[item] = last < 0 ? Copy{item, 0} : Copy{copies[last].first, copies[last].earlier + 1};
  }
  return copies;
}

}  // namespace

double copies_per_row(const Points& points) {
  const auto samples = static_cast<int64_t>(2 * std::sqrt(points.count)) + 2;
  const Buffer<uint64_t> hashes(samples);
  for (int64_t i = 0; i < samples; ++i)
    hashes[i] = hash_row(points, (mix(mix(i + 1)) >> 32) * points.count >> 32);
  double pairs = 0;
  for (const Copy& copy : group(hashes, samples, [](int32_t, int32_t) { return true; }))
    pairs += copy.earlier;
  return 2 * pairs / samples / (samples - 1) * points.count;
}

std::vector<Copy> find_copies(const Points& points, int workers) {
  constexpr int64_t kBatch = 4096;
  const Buffer<uint64_t> hashes(points.count);
  parallel_tasks(ceil_div(points.count, kBatch), workers, [&](int64_t task, int) {
    for (int64_t i = task * kBatch; i < std::min(points.count, (task + 1) * kBatch); ++i)
      hashes[i] = hash_row(points, i);
  });
  return group(hashes, points.count,
               [&](int32_t a, int32_t b) { return same_bytes(points, a, points, b); });
}

void search_without_copies(const Problem& problem, int workers,
                           void (*solve)(const Problem&, int workers)) {
  const Points& points = problem.reference;
  const int64_t k = problem.k, size = points.row_bytes();
  // A row that is left out has the results of its last copy that stays: that copy has k equal rows
  // before it, so it is not among those results itself.
  std::vector<int32_t> kept, stand_ins(points.count);
  {
    const std::vector<Copy> copies = find_copies(points, workers);
    std::vector<int32_t> last_kept(points.count);
    for (int32_t id = 0; id < points.count; ++id) {
      if (copies[id].earlier < k + problem.self) {
        last_kept[copies[id].first] = static_cast<int32_t>(kept.size());
        kept.push_back(id);
      }
      stand_ins[id] = last_kept[copies[id].first];
    }
  }
  const auto count = static_cast<int64_t>(kept.size());
  if (count == points.count) return solve(problem, workers);
  const Buffer<char> rows(count * size);
  for (int64_t i = 0; i < count && size; ++i)
    std::memcpy(rows + i * size, points.bytes(kept[i]), size);

  Problem smaller = problem;
  smaller.reference = Points(rows, points.dtype, count, points.width);
  const int64_t own = problem.self ? count : 0, real = problem.result_bytes();
  const Buffer<char> distances(own * k * real), estimates(own * real);
  const Buffer<int64_t> indices(own * k);
  if (problem.self) {
    smaller.queries = smaller.reference;
    smaller.distances = distances, smaller.indices = indices;
    smaller.estimates = problem.estimates ? +estimates : nullptr;
  }
  solve(smaller, workers);

  for (int64_t i = 0; i < smaller.queries.count * k; ++i)
    if (smaller.indices[i] >= 0) smaller.indices[i] = kept[smaller.indices[i]];
  for (int64_t id = 0; problem.self && id < points.count; ++id) {
    const int64_t from = stand_ins[id];
    std::copy_n(indices + from * k, k, problem.indices + id * k);
    std::copy_n(distances + from * k * real, k * real,
                static_cast<char*>(problem.distances) + id * k * real);
    if (problem.estimates)
      std::copy_n(estimates + from * real, real, static_cast<char*>(problem.estimates) + id * real);
  }
}

}  // namespace nk::neighbours
