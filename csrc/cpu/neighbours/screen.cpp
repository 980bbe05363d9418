#include "cpu/neighbours/screen.h"

#include <utility>
#include <vector>

#include "cpu/neighbours/kth_score.h"
#include "cpu/neighbours/refiner.h"
#include "cpu/neighbours/rows.h"
#include "cpu/threads.h"

namespace nk::neighbours {
namespace {

// No point whose value, once rounded, is at most `value` has a higher score.
float highest_score(const Ceiling& ceiling, double value, double least_result) {
  if (std::isinf(value)) return kInfinity;
  const double most = value + std::abs(value) * 0x1p-22 + least_result + ceiling.slack;
  const double term = ceiling.squared ? (ceiling.gain * most) * most : ceiling.gain * most;
  const double score =
      term + ceiling.offset + (std::abs(term) + std::abs(ceiling.offset)) * 0x1p-40;
  return std::abs(score) < 1e38 ? static_cast<float>(score + std::abs(score) * 0x1p-22 + 1e-36)
                                : kInfinity;
}

class Worker {
 public:
  Worker(const Problem& problem, const Screening& screening, int64_t slots, int64_t block,
         std::mutex* guard)
      : problem_(problem),
        screening_(screening),
        block_(block),
        ld_(block + 16),  // rows a power of two apart would share cache sets
        scorer_(screening.make_scorer(slots)),
        most_measured_(std::min(block, 4 * problem.k + 256)),
        refiner_(problem, most_measured_, guard),
        scores_(std::min(slots, screening.group) * ld_),
        listed_(ld_),
        listed_ids_(ld_),
        chosen_(ld_),
        blanks_(screening.excluded ? block : 0),
        queries_(slots) {}

  // Searches points [begin, end) for `count` queries from `query` on.
  void search(int64_t query, int64_t count, int64_t begin, int64_t end) {
    for (int64_t slot = 0; slot < count; ++slot)
      queries_[slot] = {slot, query + slot, scorer_->start(slot, query + slot), kInfinity};
    const int64_t blocks = ceil_div(end - begin, block_), stride = scattering_stride(blocks);
    for (int64_t turn = 0; turn < blocks; ++turn) {
      const int64_t first = begin + turn * stride % blocks * block_;
      const int64_t size = std::min(block_, end - first);
      for (int64_t i = 0; screening_.excluded && i < size; ++i)
        blanks_[i] = screening_.excluded[first + i] ? kNaN : 0;
      for (int64_t slot = 0; slot < count; slot += screening_.group) {
        const int64_t group = std::min(screening_.group, count - slot);
        scorer_->score(slot, group, first, first + size, scores_, ld_);
        for (int64_t i = 0; i < group; ++i)
          if (queries_[slot + i].ceiling) sift(queries_[slot + i], scores_ + i * ld_, first, size);
        problem_.advance(group * size);
      }
    }
  }

 private:
  struct Query {
    int64_t slot, row;
    std::optional<Ceiling> ceiling;
    float limit;
  };

  void sift(Query& query, float* scores, int64_t first, int64_t size) {
    for (int64_t i = 0; screening_.excluded && i < size; ++i) scores[i] += blanks_[i];
    if (const int64_t own = query.row - first; problem_.self && own >= 0 && own < size)
      scores[own] = kNaN;
    const int64_t count = round_up(size, 2 * kWidth);
    std::fill(scores + size, scores + count, kNaN);
    // Loose scores choose poorly, so more of them are tried.
    const int64_t groups = round_up(problem_.k * (screening_.sharpens ? 4 : 2), 2 * kWidth);
    if (query.limit == kInfinity && count > 4 * groups)
      settle(query, take_minima(scores, count, first, groups));
    settle(query, list(scores, count, first, query.limit));
  }

  // Moves the lowest score of each of `groups` interleaved groups to the list, and returns how many
  // groups had one. Few of the k lowest share a group.
  int64_t take_minima(float* scores, int64_t count, int64_t first, int64_t groups) {
    float* minima = listed_;
    int32_t* places = listed_ids_;
    std::fill_n(minima, groups, kInfinity);
    std::fill_n(places, groups, -1);
    // A stretch at a time, so that each pass over it finds it in the first cache.
    for (int64_t begin = 0, stretch = round_up(4096, groups); begin < count; begin += stretch) {
      for (int64_t group = 0; group < groups; group += 2 * kWidth) {
        Floats least[] = {load(minima + group), load(minima + group + kWidth)};
        Ints where[] = {load_as<Ints>(places + group), load_as<Ints>(places + group + kWidth)};
        Ints here = broadcast(static_cast<int32_t>(begin + group));
        for (int64_t i = begin + group; i < std::min(count, begin + stretch); i += groups) {
          for (int j = 0; j < 2; ++j) {
            const Floats v = load(scores + i + j * kWidth);
            where[j] = greater(where[j], (v < least[j]) ? here : broadcast(-1));
            least[j] = lesser(v, least[j]);
          }
          here += static_cast<int32_t>(groups);
        }
        std::memcpy(minima + group, least, sizeof least);
        std::memcpy(places + group, where, sizeof where);
      }
    }
    int64_t size = 0;
    for (int64_t group = 0; group < groups; ++group) {
      if (places[group] < 0) continue;
      const int64_t place = places[group] + group % (2 * kWidth);
      minima[size] = std::exchange(scores[place], kNaN);
      places[size++] = static_cast<int32_t>(first + place);
    }
    return size;
  }

  // Lists the scores that are at most `limit`, and returns how many there are.
  int64_t list(const float* scores, int64_t count, int64_t first, float limit) {
    const Floats limits = broadcast(limit);
    float* listed = listed_;
    int32_t *ids = listed_ids_, *vectors = chosen_, *last = vectors;
    // Most vectors hold no candidate. Noting the others first avoids a branch on each.
    for (int32_t i = 0; i < count; i += 2 * kWidth) {
      *last = i;
      last += (at_most(load(scores + i), limits) | at_most(load(scores + i + kWidth), limits)) != 0;
    }
    int64_t size = 0;
    for (; vectors != last; ++vectors)
      for (const int32_t i : {*vectors, *vectors + kWidth}) {
        const Floats v = load(scores + i);
        const uint32_t bits = at_most(v, limits);
        store_chosen(listed + size, v, bits);
        size += store_chosen(ids + size, lane_numbers() + static_cast<int32_t>(first + i), bits);
      }
    return size;
  }

  // Measures every listed point that the ones before it do not rule out, the lowest scores first.
  void settle(Query& query, int64_t count) {
    if (screening_.sharpens) scorer_->sharpen(query.slot, listed_ids_, count, listed_);
    for (int64_t wanted = problem_.k;; wanted *= 2) {
      count = keep_at_most(listed_, listed_ids_, count, query.limit);
      if (!count) return;
      if (count <= wanted + wanted / 2 + 4) return measure(query, listed_ids_, count);
      store(listed_ + count, broadcast(kNaN));
      const Floats pivot = broadcast(kth_score(listed_, count, wanted, wanted / 4));
      int64_t chosen = 0;
      for (int64_t i = 0; i < count; i += kWidth) {
        const Floats v = load(listed_ + i);
        chosen += store_chosen(chosen_ + chosen, load_as<Ints>(listed_ids_ + i), at_most(v, pivot));
        store(listed_ + i, v <= pivot ? broadcast(kNaN) : v);
      }
      measure(query, chosen_, chosen);
    }
  }

  void measure(Query& query, int32_t* ids, int64_t count) {
    const double least_result = problem_.queries.dtype == DType::kFloat64
                                    ? std::numeric_limits<double>::min()
                                    : std::numeric_limits<float>::min();
    for (int64_t done = 0; done < count; done += most_measured_) {
      const double kth =
          refiner_.merge({query.row, ids + done, std::min(most_measured_, count - done)});
      query.limit = highest_score(*query.ceiling, kth, least_result);
    }
  }

  const Problem& problem_;
  const Screening& screening_;
  const int64_t block_, ld_;
  const std::unique_ptr<Scorer> scorer_;
  const int64_t most_measured_;
  Refiner refiner_;
  Buffer<float> scores_, listed_;
  Buffer<int32_t> listed_ids_, chosen_;
  Buffer<float> blanks_;  // NaN for an excluded point, and otherwise zero
  std::vector<Query> queries_;
};

}  // namespace

// A task is a batch of queries and a part of the points. There is one part unless queries are few.
void screen(const Problem& problem, const Screening& screening, int workers) {
  constexpr int64_t kMostInBatch = 128;
  const int64_t queries = problem.queries.count, points = problem.reference.count;
  const bool split = queries < 2 * screening.group * workers &&
                     points > workers * (queries > 1 ? 256 : 32) * problem.k;
  const int64_t part = round_up(ceil_div(points, split ? workers : 1), kScreenedTogether);
  const int64_t parts = ceil_div(points, part), least = ceil_div(queries, kMostInBatch);
  int64_t batch = ceil_div(queries, split ? least : round_up(least, workers));
  if (batch > screening.group) batch = round_up(batch, screening.group);
  const int64_t block =
      round_up(ceil_div(part, ceil_div(part, screening.block)), kScreenedTogether);

  std::mutex guard;
  const auto close = [&](int64_t begin, int64_t end) {
    for (int64_t query = begin; query < end; ++query) Refiner::close(problem, query);
  };
  if (parts > 1) Refiner::open(problem, 0, queries);
  parallel_tasks(ceil_div(queries, batch) * parts, workers, [&](int64_t task, int) {
    const int64_t query = task / parts * batch, count = std::min(batch, queries - query);
    const int64_t begin = task % parts * part;
    if (parts == 1) Refiner::open(problem, query, query + count);
    Worker(problem, screening, count, block, parts > 1 ? &guard : nullptr)
        .search(query, count, begin, std::min(points, begin + part));
    if (parts == 1) close(query, query + count);
  });
  if (parts > 1) close(0, queries);
}

}  // namespace nk::neighbours
