// A search of points that mostly vary in a few directions, as real embeddings do.
//
// Tiles score only the projections on those directions, the strongest first. Projecting shortens
// distances, so a pair whose projections are too far apart is dropped, and only the others are
// scored in full. That needs tight limits from the start, so rows are put in an order that keeps
// near ones together, and each query looks at its surroundings first.
#include "cpu/neighbours/encoder.h"
#include "cpu/neighbours/kth_score.h"
#include "cpu/neighbours/locality.h"
#include "cpu/neighbours/search.h"
#include "cpu/neighbours/sweep.h"

namespace nk::neighbours {
namespace {

constexpr float kLevels = 32000;  // each row's length in steps, so that products fit int32
constexpr int64_t kBlock = 512;

// The points, and after them the queries unless it is a self-search, as int16 rows.
class FullRows {
 public:
  FullRows(int64_t count, int64_t width)
      : ld_(round_up(width, 2 * kWidth)), codes_(count * ld_), terms_(count) {}

  static float relative_error(int64_t width) {
    return 0.52f * std::sqrt(1.f * width) / kLevels + 0x1p-22f;
  }

  void store(int64_t id, const float* x, const Encoder::Row& row) {
    const float step = row.length / kLevels;
    int16_t* codes = codes_ + id * ld_;
    round_row(x, ld_, step, codes);
    float square;
    products<1>(codes, &codes, &square);
    terms_[id] = {step, row.kind == Encoder::Row::kPlain ? square * (step * step) : kNaN};
  }

  float squared_norm(int64_t id) const { return terms_[id].squared_norm; }

  // Calls visit(i, score) for row `own` and each of the rows ids[places[i]].
  template <class Visit>
  NK_INLINE void score(int64_t own, const int32_t* ids, const int32_t* places, int64_t count,
                       Visit visit) const {
    const int16_t* x = codes_ + own * ld_;
    const float factor = -2 * terms_[own].step, squared_norm = terms_[own].squared_norm;
    const auto some = [&](auto size, int64_t first) __attribute__((always_inline)) {
      const int16_t* rows[size];
      float dots[size];
      for (int i = 0; i < size; ++i) rows[i] = codes_ + ids[places[first + i]] * ld_;
      products<size>(x, rows, dots);
      for (int i = 0; i < size; ++i) {
        const Terms& other = terms_[ids[places[first + i]]];
        visit(first + i, (squared_norm + other.squared_norm) + dots[i] * other.step * factor);
      }
    };
    int64_t first = 0;
    for (; first + 4 <= count; first += 4) some(std::integral_constant<int, 4>{}, first);
    for (; first < count; ++first) some(std::integral_constant<int, 1>{}, first);
  }

 private:
  struct Terms {
    float step, squared_norm;
  };

  template <int kCount>
  NK_INLINE void products(const int16_t* x, const int16_t* const* rows, float* dots) const {
    Words sums[kCount] = {};
#pragma GCC unroll 2
    for (int64_t at = 0, ld = ld_; at < ld; at += 2 * kWidth)
      for (int i = 0; i < kCount; ++i)
        sums[i] = add_products(sums[i], load_as<Words>(x + at), load_as<Words>(rows[i] + at));
    for (int i = 0; i < kCount; ++i)
      dots[i] = static_cast<float>(static_cast<int32_t>(sum_lanes(sums[i])));
  }

  const int64_t ld_;
  Buffer<int16_t> codes_;
  Buffer<Terms> terms_;
};

class ProjectedSweep {
 public:
  ProjectedSweep(const Problem& problem, int workers)
      : problem_(problem),
        workers_(workers),
        points_(problem.reference.count),
        queries_(problem.queries.count),
        shift_(problem.self ? 0 : points_),
        // With many directions the first 32 seldom rule out a tile.
        chunk_(problem.basis->size >= 128 ? 64 : 32),
        surroundings_(std::min(
            round_up(std::max<int64_t>(16 * problem.k, points_ < 20000 ? 512 : 1024), kTileColumns),
            ScoreTile::kMostColumns)),
        quantiser_(problem.reference, problem.metric),
        full_(shift_ + queries_, problem.queries.width),
        columns_(points_, problem.basis->size, chunk_),
        separate_rows_(problem.self ? 0 : queries_, problem.basis->size, chunk_),
        lists_(problem, quantiser_, error(), round_up(queries_, kTileColumns)) {
    std::fill(lists_.limits() + queries_, lists_.limits() + round_up(queries_, kTileColumns), 0.f);
  }

  // Returns false, having written nothing, if a row is too far from the others for float32.
  bool run() {
    if (!encode()) return false;
    for (int i = 0; i < workers_; ++i) scratch_.emplace_back(problem_, surroundings_, kBlock);
    Refiner::open(problem_, 0, queries_);
    if (problem_.self) {
      const Spans spans(points_, workers_);
      parallel_tasks(spans.count(), workers_, [&](int64_t span, int worker) {
        seed(spans[span], scratch_[worker]);
        sweep(spans[span], spans[span], scratch_[worker]);
      });
      spans.each_pair(workers_, [&](Rows left, Rows right, int worker) {
        sweep(left, right, scratch_[worker]);
      });
    } else {
      in_batches(512, [&](Rows batch, Scratch& scratch) {
        seed(batch, scratch);
        sweep(batch, {0, points_}, scratch);
      });
    }
    in_batches(Refiner::kMostTogether, [&](Rows batch, Scratch& scratch) {
      lists_.finish(batch.begin, batch.end, scratch.refiner);
      for (int64_t slot = batch.begin; slot < batch.end; ++slot)
        Refiner::close(problem_, query_ids()[slot]);
    });
    return true;
  }

 private:
  struct Scratch : Sweeper {
    Scratch(const Problem& problem, int64_t seeded, int64_t block)
        : Sweeper(problem, seeded, block),
          ld(std::max(seeded, block) + kWidth),
          places(kTileRows * ld),
          scores(ld) {}

    int64_t ld;
    Buffer<int32_t> places;
    Buffer<float> scores;
  };

  // One bound for both kinds of score, so that one limit serves both.
  Bound::Error error() const {
    Bound::Error error = Panels::error(quantiser_, problem_.basis->size, chunk_);
    error.relative = std::max(error.relative * 1.01f + static_cast<float>(problem_.basis->error()),
                              FullRows::relative_error(problem_.queries.width));
    error.absolute += Encoder::kLeastLength;
    return error;
  }

  const Panels& rows() const { return problem_.self ? columns_ : separate_rows_; }
  const std::vector<int32_t>& query_ids() const { return problem_.self ? point_ids_ : query_ids_; }

  template <class Body>
  void in_batches(int64_t most, Body body) {
    const int64_t size =
        round_up(ceil_div(queries_, round_up(ceil_div(queries_, most), workers_)), kTileRows);
    parallel_tasks(ceil_div(queries_, size), workers_, [&](int64_t task, int worker) {
      body(Rows{task * size, std::min(queries_, (task + 1) * size)}, scratch_[worker]);
    });
  }

  bool encode() {
    constexpr int64_t kBatch = 32 * Encoder::kMostRows;
    const int64_t size = problem_.basis->size, ld = round_up(size, kWidth);
    const Buffer<float> projections((shift_ + queries_) * ld);
    std::atomic<bool> is_tame{true};
    const auto read = [&](const Points& points, int64_t shift) {
      parallel_tasks(ceil_div(points.count, kBatch), workers_, [&](int64_t task, int) {
        Encoder encoder(quantiser_, problem_.metric, problem_.basis, points.width,
                        Encoder::kMostRows);
        const int64_t end = std::min(points.count, (task + 1) * kBatch);
        for (int64_t id = task * kBatch, i = 0; id < end; ++id, i = (i + 1) % Encoder::kMostRows) {
          if (!i) encoder.read(points, id, std::min(Encoder::kMostRows, end - id));
          if (encoder.row(i).kind == Encoder::Row::kWild) is_tame = false;
          full_.store(shift + id, encoder.coordinates(i), encoder.row(i));
          std::copy_n(encoder.projection(i), ld, projections + (shift + id) * ld);
        }
        problem_.check();
      });
    };
    read(problem_.reference, 0);
    if (!problem_.self) read(problem_.queries, shift_);
    if (!is_tame) return false;

    for (const int32_t id : order_by_locality(projections, shift_ + queries_, ld, workers_)) {
      if (id < points_) point_ids_.push_back(id);
      if (id >= shift_) homes_.push_back(static_cast<int32_t>(point_ids_.size()));
      if (id >= points_) query_ids_.push_back(static_cast<int32_t>(id - shift_));
    }
    const Quantiser identity(size);
    const auto pack = [&](Panels& panels, const std::vector<int32_t>& ids, int64_t shift) {
      parallel_tasks(ceil_div(ids.size(), kBatch), workers_, [&](int64_t task, int) {
        const int64_t begin = task * kBatch, count = std::min<int64_t>(kBatch, ids.size() - begin);
        const Buffer<float> gathered(count * size);
        for (int64_t i = 0; i < count; ++i) {
          const int64_t id = shift + ids[begin + i];
          std::copy_n(projections + id * ld, size, gathered + i * size);
          if (std::isnan(full_.squared_norm(id))) gathered[i * size] = kNaN;
        }
        panels.pack(Points(gathered, DType::kFloat32, count, size), identity, 0, count, begin);
      });
    };
    pack(columns_, point_ids_, 0);
    pack(separate_rows_, query_ids_, shift_);
    return true;
  }

  // Gives each query a limit from the points around it whose projections are nearest. It lists none
  // of them, as the sweep will meet them again.
  void seed(Rows batch, Scratch& scratch) {
    const int64_t k = problem_.k;
    for (int64_t row = batch.begin; row < batch.end; row += kTileRows) {
      const int64_t start =
          std::min<int64_t>(homes_[row] - surroundings_ / 2, points_ - surroundings_);
      const int64_t first = round_up(std::max<int64_t>(start, 0), kTileColumns);
      ScoreTile& tile = scratch.tile;
      tile.score(rows(), row, columns_, first, std::min(points_, first + surroundings_));
      const int64_t count = std::min<int64_t>(kTileRows, batch.end - row);
      scratch.exclude_own(row, count, first);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t query = query_ids()[row + i];
        lists_.start(row + i, query, full_.squared_norm(shift_ + query));
        const Floats pivot = broadcast(kth_score(tile.row(i), tile.columns(), k + k / 2, k / 2));
        int64_t size = 0;
        for (int64_t j = 0; j < tile.columns(); j += kWidth)
          size +=
              store_chosen(scratch.places + size, lane_numbers() + static_cast<int32_t>(first + j),
                           at_most(load(tile.row(i) + j), pivot));
        float* scores = scratch.scores;
        full_.score(shift_ + query, point_ids_.data(), scratch.places, size,
                    [&](int64_t at, float score) { scores[at] = score; });
        store(scores + size, broadcast(kNaN));
        lists_.limit_to(row + i, kth_score(scores, size, k, k / 8));
      }
    }
  }

  void tighten(Rows slots) {
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) lists_.tighten(slot);
  }

  // In a self-search `left` is `right`, or comes before it, and each pair is offered to both ends.
  void sweep(Rows left, Rows right, Scratch& scratch) {
    const bool self = problem_.self;
    const float* limits = lists_.limits();
    const int64_t blocks = ceil_div(right.end - right.begin, kBlock);
    const int64_t home = self || left.begin == left.end ? 0 : homes_[left.begin] / kBlock;
    for (int64_t turn = 0; turn < blocks; ++turn) {
      const int64_t block = right.begin + (home + turn) % blocks * kBlock;
      const int64_t last = std::min(right.end, block + kBlock);
      const int64_t stop = self ? std::min(left.end, last) : left.end;
      for (int64_t row = left.begin; row < stop; row += kTileRows) {
        const int64_t first = self ? std::max(block, row - row % kTileColumns) : block;
        const int64_t count = std::min<int64_t>(kTileRows, stop - row);
        Panels::Hits hits{scratch.places, scratch.ld, {}};
        rows().list_near(row, columns_, first, last, limits + row, self ? limits : nullptr, hits);
        for (int64_t i = 0; i < count; ++i) {
          const int32_t *places = hits.slots + i * hits.ld, *end = places + hits.counts[i];
          while (self && places != end && *places <= row + i) ++places;
          const int32_t query = query_ids()[row + i];
          full_.score(shift_ + query, point_ids_.data(), places, end - places,
                      [&](int64_t at, float score) {
                        if (score <= limits[row + i])
                          lists_.offer(row + i, score, point_ids_[places[at]], scratch.refiner);
                        if (self && score <= limits[places[at]])
                          lists_.offer(places[at], score, query, scratch.refiner);
                      });
        }
      }
      problem_.advance((self && left.begin != right.begin ? 2 : 1) * (left.end - left.begin) *
                       (last - block));
      if (!self && turn % 8 == 7) tighten(left);
    }
    if (self) tighten(left), tighten(right);
  }

  const Problem& problem_;
  const int workers_;
  const int64_t points_, queries_, shift_, chunk_, surroundings_;
  const Quantiser quantiser_;
  FullRows full_;
  Panels columns_, separate_rows_;  // of the projections, in order
  Shortlists lists_;                // in the order of the queries
  std::vector<int32_t> point_ids_, query_ids_;
  std::vector<int32_t> homes_;  // where each query stands among the points
  std::vector<Scratch> scratch_;
};

}  // namespace

bool sweep_projected(const Problem& problem, int workers) {
  const int64_t rows = problem.reference.count + (problem.self ? 0 : problem.queries.count);
  return rows <= std::numeric_limits<int32_t>::max() && ProjectedSweep(problem, workers).run();
}

}  // namespace nk::neighbours
