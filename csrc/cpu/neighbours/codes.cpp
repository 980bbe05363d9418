#include "cpu/neighbours/codes.h"

#include <vector>

#include "cpu/neighbours/rows.h"
#include "cpu/neighbours/screen.h"
#include "cpu/threads.h"

namespace nk::neighbours {
namespace {

constexpr int kGroup = kWidth > 8 ? 8 : 4, kTile = 2 * kWidth;  // queries and points of one tile

// A query's length in steps: its features fit int16, and its products with a point int32.
double query_levels(int64_t width) { return std::min(32000.0, 1.2e7 / std::sqrt(width + 1.0)); }

// What a rounded query is off by, for each unit of its length.
double query_error(int64_t width) { return 0.52 * std::sqrt(width + 1.0) / query_levels(width); }

// The median length of a few rows. Any length is correct, but one like the points' gives the
// tightest bounds.
double typical_length(const Points& points, double scale) {
  std::vector<double> lengths;
  for (int64_t i = 0; i < 9; ++i) {
    const auto [power, inverse] = unit_of(points, points.count * (2 * i + 1) / 18);
    const double length = scale / power / inverse;
    if (length > 0x1p-20 && length < 0x1p80) lengths.push_back(length);
  }
  std::sort(lengths.begin(), lengths.end());
  return lengths.empty() ? 1 : lengths[lengths.size() / 2];
}

// The next 2 * kWidth codes, as int16.
NK_INLINE Words load_codes(const int8_t* codes) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepi8_epi16(load_as<__m256i>(codes)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepi8_epi16(load_as<__m128i>(codes)));
#else
  return Words(__builtin_convertvector(load_as<Vec<int8_t, kTile> >(codes), Vec<int16_t>));
#endif
}

}  // namespace

Codes::Codes(const Points& points, Metric metric, const Basis* basis, int workers)
    : metric_(metric),
      width_(points.width),
      capacity_(round_up(points.count, kScreenedTogether)),
      quantiser_(points, metric),
      query_length_(metric == Metric::kInnerProduct ? typical_length(points, quantiser_.scale) : 0),
      basis_(basis),
      first_(capacity_, round_up(basis ? basis->size : width_, 2)),
      second_(basis ? capacity_ : 0, round_up(width_, kTile)),
      own_terms_(capacity_),
      remainders_(basis ? capacity_ : 0) {
  // The last tile's spare points are scored too, and then ignored.
  const int64_t whole = points.count / kTile * kTile, spare = capacity_ - whole;
  std::fill_n(first_.codes + whole * first_.width, spare * first_.width, 0);
  for (float* terms :
       {+first_.steps, +first_.errors, +own_terms_, basis ? +remainders_ : +own_terms_})
    std::fill_n(terms + whole, spare, 0.f);

  const int64_t batch = round_up(std::min<int64_t>(ceil_div(points.count, workers), 3072), 96);
  parallel_tasks(ceil_div(points.count, batch), workers, [&](int64_t task, int) {
    encode(points, task * batch, std::min(points.count, (task + 1) * batch));
  });
}

void Codes::encode(const Points& points, int64_t begin, int64_t end) {
  Encoder encoder(quantiser_, metric_, basis_, width_, Encoder::kMostRows);
  const Buffer<int8_t> first_codes(round_up(first_.width, kWidth));
  const double origin = std::sqrt(dot(quantiser_.origin, quantiser_.origin, width_));
  const auto round = [](Level& level, int64_t id, const float* x, float length, double more_error,
                        int8_t* codes) {
    const int64_t room = round_up(level.width, kWidth);
    Floats most = broadcast(Encoder::kLeastLength);
    for (int64_t i = 0; i < room; i += kWidth)
      most = greater(most, greater(load(x + i), -load(x + i)));
    const float error = round_row(x, room, level.steps[id] = greatest_lane(most) / 127, codes);
    // 2^-19 covers the float32 steps of a score.
    const double relative = query_error(level.width) + more_error + 0x1p-19;
    level.errors[id] = static_cast<float>((error + relative * (length + error)) * (1 + more_error));
  };
  for (int64_t first = begin; first < end; first += Encoder::kMostRows) {
    const int64_t count = std::min(Encoder::kMostRows, end - first);
    encoder.read(points, first, count);
    for (int64_t i = 0, id = first; i < count; ++i, ++id) {
      const Encoder::Row& row = encoder.row(i);
      if (basis_) {
        const double error = 3 * basis_->error();
        round(first_, id, encoder.projection(i), row.length, error, first_codes);
        round(second_, id, encoder.coordinates(i), row.length, 0,
              second_.codes + id * second_.width);
        remainders_[id] = row.remainder;
      } else {
        round(first_, id, encoder.coordinates(i), row.length, 0, first_codes);
      }
      int8_t* pairs = first_.codes + (id - id % kTile) * first_.width + id % kTile * 2;
      for (int64_t j = 0, width = first_.width; j < width; j += 2)
        std::memcpy(pairs + j * kTile, first_codes + j, 2);

      double term = row.square;
      if (metric_ == Metric::kInnerProduct)  // less what float64 loses, here and in the exact stage
        term = -2 * row.along_origin -
               (width_ + 8) * 0x1p-50 * (query_length_ + origin) * (origin + row.length);
      term -= std::abs(term) * 0x1p-20;
      own_terms_[id] = row.kind == Encoder::Row::kUnusable ? kNaN
                       : row.kind == Encoder::Row::kWild || !(term > -0x1p125)
                           ? -kInfinity
                           : static_cast<float>(term);
    }
  }
}

class Codes::QueryBatch : public Scorer {
 public:
  QueryBatch(const Codes& codes, const Problem& problem, int64_t slots)
      : codes_(codes),
        problem_(problem),
        slots_(slots),
        encoder_(codes.quantiser_, codes.metric_, codes.basis_, codes.width_,
                 std::min(slots, Encoder::kMostRows)),
        first_room_(round_up(codes.first_.width, kTile)),
        first_(round_up(slots, kGroup) * first_room_),
        second_(codes.basis_ ? slots * codes.second_.width : 0),
        terms_(round_up(slots, kGroup)) {
    std::fill_n(+first_, round_up(slots, kGroup) * first_room_, 0);
  }

  std::optional<Ceiling> start(int64_t slot, int64_t query) override {
    const int64_t place = slot % Encoder::kMostRows;
    if (!place)
      encoder_.read(problem_.queries, query, std::min(Encoder::kMostRows, slots_ - slot),
                    codes_.query_length_);
    const Encoder::Row& row = encoder_.row(place);
    const auto round = [&](const float* x, int64_t width, int16_t* target) {
      const auto step = static_cast<float>(row.length / query_levels(width));
      round_row(x, round_up(width, kWidth), step, target);
      return -2 * step;
    };
    Terms& terms = terms_[slot] = {0, 0, -2 * row.length, -2 * row.remainder};
    const float* leading = codes_.basis_ ? encoder_.projection(place) : encoder_.coordinates(place);
    terms.first_step = round(leading, codes_.first_.width, first_ + slot * first_room_);
    if (const int64_t width = codes_.second_.width; codes_.basis_)
      terms.second_step = round(encoder_.coordinates(place), width, second_ + slot * width);

    if (row.kind == Encoder::Row::kUnusable) return std::nullopt;
    const double scale = codes_.quantiser_.scale, *origin = codes_.quantiser_.origin;
    Ceiling ceiling{true, scale * scale, 0, -row.square};
    if (codes_.metric_ == Metric::kCosine)
      ceiling = {false, 2 * scale * scale, (codes_.width_ + 16) * 0x1p-50, -row.square};
    if (codes_.metric_ == Metric::kInnerProduct)
      ceiling = {false, 2 * scale * row.factor, 0,
                 2 * (row.along_origin + dot(origin, origin, codes_.width_))};
    if (row.kind == Encoder::Row::kWild || !std::isnormal(ceiling.gain)) ceiling.offset = kInfinity;
    return ceiling;
  }

  void score(int64_t slot, int64_t count, int64_t begin, int64_t end, float* scores,
             int64_t ld) override {
    (has_vnni() ? score_with<true>(slot, count, begin, end, scores, ld)
                : score_with<false>(slot, count, begin, end, scores, ld));
  }

  void sharpen(int64_t slot, const int32_t* ids, int64_t count, float* scores) override {
    constexpr int kTogether = 4;
    const Level& level = codes_.second_;
    const int64_t width = level.width;
    const int16_t* x = second_ + slot * width;
    const Terms terms = terms_[slot];
    for (int64_t first = 0; first < count; first += kTogether) {
      const int8_t* rows[kTogether];
      for (int i = 0; i < kTogether; ++i) {
        rows[i] = level.codes + ids[std::min(first + i, count - 1)] * width;
        const int8_t* ahead =
            level.codes + ids[std::min(first + 2 * kTogether + i, count - 1)] * width;
        for (int64_t at = 0; at < width; at += 64) __builtin_prefetch(ahead + at);
      }
      Words sums[kTogether] = {};
      for (int64_t at = 0; at < width; at += kTile)
        for (int i = 0; i < kTogether; ++i)
          sums[i] = add_products(sums[i], load_as<Words>(x + at), load_codes(rows[i] + at));
      for (int i = 0; i < kTogether && first + i < count; ++i) {
        const int32_t id = ids[first + i];
        const auto product = static_cast<float>(static_cast<int32_t>(sum_lanes(sums[i])));
        scores[first + i] = codes_.own_terms_[id] + level.errors[id] * terms.length +
                            product * level.steps[id] * terms.second_step;
      }
    }
  }

 private:
  // Each is multiplied by -2.
  struct Terms {
    float first_step, second_step, length, remainder;
  };

  template <bool kVnni>
  void score_with(int64_t slot, int64_t count, int64_t begin, int64_t end, float* scores,
                  int64_t ld) const {
    if (count == kGroup) return score_tiles<kGroup, kVnni>(slot, begin, end, scores, ld);
    for (; count >= 3; count -= 3, slot += 3, scores += 3 * ld)
      score_tiles<3, kVnni>(slot, begin, end, scores, ld);
    if (count == 2) score_tiles<2, kVnni>(slot, begin, end, scores, ld);
    if (count == 1) score_tiles<1, kVnni>(slot, begin, end, scores, ld);
  }

  // With few queries memory sets the pace, and a core reads several distant streams faster than
  // one.
  template <int kQueries, bool kVnni>
  void score_tiles(int64_t slot, int64_t begin, int64_t end, float* scores, int64_t ld) const {
    constexpr int kStreams = std::max(1, 4 / kQueries);
    const Level& level = codes_.first_;
    const int64_t width = level.width, room = first_room_;
    const int16_t* x = first_ + slot * room;
    const float *own_terms = codes_.own_terms_, *steps = level.steps, *errors = level.errors;
    const float* remainders = codes_.basis_ ? +codes_.remainders_ : errors;
    Terms terms[kQueries];
    std::copy_n(&terms_[slot], kQueries, terms);
    const int64_t tiles = ceil_div(end - begin, kTile), stretch = ceil_div(tiles, kStreams);
    for (int64_t tile = 0; tile < stretch; ++tile) {
      int64_t firsts[kStreams];
      const int8_t* codes[kStreams];
      for (int s = 0; s < kStreams; ++s) {
        firsts[s] = begin + std::min(s * stretch + tile, tiles - 1) * kTile;
        codes[s] = level.codes + firsts[s] * width;
      }
      Words sums[kStreams][kQueries][2] = {};
#pragma GCC unroll 2
      for (int64_t at = 0; at < width; at += 2) {
#pragma GCC unroll 4
        for (int s = 0; s < kStreams; ++s) {
          if (kStreams == 1)
            __builtin_prefetch(
                reinterpret_cast<const void*>(uintptr_t(codes[s]) + at * kTile + 1024));
          const Words y[] = {load_codes(codes[s] + at * kTile),
                             load_codes(codes[s] + (at + 1) * kTile)};
#pragma GCC unroll 8
          for (int i = 0; i < kQueries; ++i) {
            const Words pair = broadcast(load_as<uint32_t>(x + i * room + at));
            for (int j = 0; j < 2; ++j)
              sums[s][i][j] = add_products<kVnni>(sums[s][i][j], pair, y[j]);
          }
        }
      }
#pragma GCC unroll 8
      for (int vector = 0; vector < 2 * kStreams; ++vector) {
        const int64_t s = vector / 2, j = vector % 2, at = firsts[s] + j * kWidth;
        const Floats own = load(own_terms + at), step = load(steps + at);
        const Floats error = load(errors + at), remainder = load(remainders + at);
#pragma GCC unroll 8
        for (int i = 0; i < kQueries; ++i) {
          const Floats product = __builtin_convertvector(Ints(sums[s][i][j]), Floats) * step;
          store(scores + i * ld + (at - begin), own + error * terms[i].length +
                                                    remainder * terms[i].remainder +
                                                    product * terms[i].first_step);
        }
      }
    }
  }

  const Codes& codes_;
  const Problem& problem_;
  const int64_t slots_;
  Encoder encoder_;
  const int64_t first_room_;
  Buffer<int16_t> first_, second_;
  std::vector<Terms> terms_;
};

void Codes::search(const Problem& problem, const bool* excluded, int workers) const {
  const auto make = [&](int64_t slots) {
    return std::make_unique<QueryBatch>(*this, problem, slots);
  };
  screen(problem, {make, kGroup, 16384, basis_ != nullptr, excluded}, workers);
}

}  // namespace nk::neighbours
