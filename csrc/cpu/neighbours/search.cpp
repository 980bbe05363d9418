#include "cpu/neighbours/search.h"

#include "cpu/neighbours/sets.h"

namespace nk::neighbours {
namespace {

// A tree's cost for one query doubles with each feature, and building it costs as much as sweeping
// some hundreds of queries.
bool suits_tree(int64_t queries, int64_t points, int64_t width, int64_t k) {
  return width >= 1 && width <= kMostTreeFeatures && queries >= 1024 &&
         points >= (32 * (k + 12)) << width;
}

}  // namespace

void search(const View& x, const std::optional<View>& reference, const View& distances,
            const View& indices, const std::optional<View>& estimates,
            std::function<void(double)> report) {
  const View& y = reference ? *reference : x;
  const int64_t sets = x.shape[0], queries = x.shape[1], points = y.shape[1], width = x.shape[2];
  const int64_t k = indices.shape[2], real = x.dtype == DType::kFloat64 ? 8 : 4;
  const auto method = suits_tree(queries, points, width, k) ? search_tree
                      : reference                           ? search_reference
                                                            : search_self;
  Job job(1.0 * sets * queries * points, std::move(report));
  const double work = ((queries + 30.0) * points / 64 + queries * k / 4.0) * (width + 32);
  for_each_set(sets, work, [&](int64_t set, int workers) {
    const int64_t first = set * queries;
    method({Points(x, set), Points(y, set), !reference, k, distances.as<char>() + first * k * real,
            indices.as<int64_t>() + first * k,
            estimates ? estimates->as<char>() + first * real : nullptr, job},
           workers);
  });
}

}  // namespace nk::neighbours
