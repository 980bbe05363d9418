#include "cpu/neighbours/codes.h"

#include <vector>

#include "cpu/clipping/gemm.h"
#include "cpu/neighbours/rows.h"
#include "cpu/neighbours/screen.h"
#include "cpu/threads.h"

namespace nk::neighbours {
namespace {

constexpr int kGroup = kWidth > 8 ? 8 : 4, kTile = 2 * kWidth;  // queries and points of one tile
constexpr int64_t kEncodedTogether = 24;
// Keeps steps and their products normal numbers.
constexpr float kLeastLength = 0x1p-35f;

// A query's length in steps: its features fit int16, and its products with a point int32.
double query_levels(int64_t width) { return std::min(32000.0, 1.2e7 / std::sqrt(width + 1.0)); }

// What a rounded query is off by, for each unit of its length.
double query_error(int64_t width) { return 0.52 * std::sqrt(width + 1.0) / query_levels(width); }

// The same for a float32 projection on a basis that was rounded to float32.
double projection_error(int64_t width, int64_t directions) {
  return (width + 8) * 0x1p-24 * std::sqrt(directions);
}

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

// Writes the nearest multiples of `step`, and returns the length of the error. `width` is a
// multiple of kWidth.
template <class Code>
float round_row(const float* x, int64_t width, float step, Code* codes) {
  const float inverse = 1 / step;
  Floats squares{};
  for (int64_t i = 0; i < width; i += kWidth) {
    const Floats v = load(x + i), levels = (v * inverse + 0x1.8p23f) - 0x1.8p23f;
    const auto narrow =
        __builtin_convertvector(__builtin_convertvector(levels, Ints), Vec<Code, kWidth>);
    std::memcpy(codes + i, &narrow, sizeof narrow);
    squares += (v - levels * step) * (v - levels * step);
  }
  return std::sqrt(sum_lanes(squares)) * (1.001f + width * 0x1p-24f) + kLeastLength;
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

// Brings up to kEncodedTogether rows into float32 coordinates, and projects them.
class Codes::Encoder {
 public:
  struct Row {
    enum { kUnusable, kWild, kPlain } kind;  // a wild row is too long for float32 products
    double square, along_origin;             // |x|² and x·origin, in coordinates
    float length, remainder;                 // at least |x|, and its part outside the basis
    double factor;                           // that the row was multiplied by
  };

  Encoder(const Codes& codes, int64_t most)
      : codes_(codes),
        width_(codes.width_),
        room_(round_up(width_, kTile)),
        head_room_(round_up(codes.directions_, kTile)),
        wide_(room_),
        coordinates_(most * room_),
        projections_(most * head_room_),
        offsets_(codes.is_projected() ? most + width_ : 0),
        most_(most) {
    std::fill_n(+coordinates_, most * room_, 0.f);
    std::fill_n(+projections_, most * head_room_, 0.f);
    for (int64_t i = 0; codes.is_projected() && i < most + width_; ++i)
      offsets_[i] = i < most ? i * room_ : i - most;
  }

  void read(const Points& points, int64_t first, int64_t count, bool are_queries) {
    for (int64_t i = 0; i < count; ++i) rows_[i] = read_one(points, first + i, i, are_queries);
    if (!codes_.is_projected()) return;
    const Indexed<float> left{coordinates_, offsets_, offsets_ + most_};
    multiply({count, codes_.directions_, width_, false}, left, codes_.basis_, +projections_,
             head_room_);
    const double margin = 3 * projection_error(width_, codes_.directions_);
    for (int64_t i = 0; i < count; ++i) {
      Floats squares{};
      for (int64_t j = 0; j < head_room_; j += kWidth)
        squares += load(projection(i) + j) * load(projection(i) + j);
      const double left_over = rows_[i].square * (1 + margin) - sum_lanes(squares);
      rows_[i].remainder = static_cast<float>(std::sqrt(std::max(left_over, 0.0))) + kLeastLength;
    }
  }

  const Row& row(int64_t i) const { return rows_[i]; }
  const float* coordinates(int64_t i) const { return coordinates_ + i * room_; }
  const float* projection(int64_t i) const { return projections_ + i * head_room_; }

 private:
  Row read_one(const Points& points, int64_t index, int64_t place, bool is_query) {
    const Metric metric = codes_.metric_;
    float* target = coordinates_ + place * room_;
    const bool rescaled = is_query && metric == Metric::kInnerProduct;
    Row row{Row::kPlain, 0, 0, kLeastLength, 0, codes_.quantiser_.scale};
    if (read_row(points, index, rescaled || metric == Metric::kCosine, wide_)) {
      const double scale = rescaled ? codes_.query_length_ : row.factor;
      if (rescaled) {
        const auto [power, inverse] = unit_of(points, index);
        row.factor = scale * inverse * power;
      }
      const double* origin = codes_.quantiser_.origin;
      Wide squares{}, along{};
      for (int64_t i = 0; i < width_; i += kWidth) {
        const Wide v = load_wide(wide_ + i), o = load_wide(origin + i);
        const Wide x{v.low * scale - o.low, v.high * scale - o.high};
        squares.low += x.low * x.low, squares.high += x.high * x.high;
        along.low += x.low * o.low, along.high += x.high * o.high;
        store(target + i, to_floats(x));
      }
      const double square = sum_lanes(squares.low + squares.high);
      const double along_origin = sum_lanes(along.low + along.high);
      if (square < 0x1p80 && std::abs(along_origin) < 0x1p120) {
        row.square = square, row.along_origin = along_origin;
        row.length += static_cast<float>(std::sqrt(square) * 1.0001);
        return row;
      }
    }
    row.kind = is_usable(points, index, metric) ? Row::kWild : Row::kUnusable;
    std::fill_n(target, room_, 0.f);
    return row;
  }

  const Codes& codes_;
  const int64_t width_, room_, head_room_;
  Buffer<double> wide_;
  Buffer<float> coordinates_, projections_;
  Buffer<int64_t> offsets_;  // of each row and then of each feature, for `multiply`
  const int64_t most_;
  Row rows_[kEncodedTogether];
};

Codes::Codes(const Points& points, Metric metric, const View* basis, int workers)
    : metric_(metric),
      width_(points.width),
      directions_(basis ? basis->shape[1] : 0),
      capacity_(round_up(points.count, kScreenedTogether)),
      quantiser_(points, metric),
      query_length_(metric == Metric::kInnerProduct ? typical_length(points, quantiser_.scale) : 0),
      basis_(basis ? width_ : 0, directions_),
      first_(capacity_, round_up(basis ? directions_ : width_, 2)),
      second_(basis ? capacity_ : 0, round_up(width_, kTile)),
      own_terms_(capacity_),
      remainders_(basis ? capacity_ : 0) {
  basis_.clear(basis ? width_ : 0);
  for (int64_t i = 0; basis && i < width_; ++i)
    std::copy_n(basis->as<float>() + i * directions_, directions_, basis_.row(i));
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
  Encoder encoder(*this, kEncodedTogether);
  const Buffer<int8_t> first_codes(round_up(first_.width, kWidth));
  const double origin = std::sqrt(dot(quantiser_.origin, quantiser_.origin, width_));
  const auto round = [](Level& level, int64_t id, const float* x, float length, double more_error,
                        int8_t* codes) {
    const int64_t room = round_up(level.width, kWidth);
    Floats most = broadcast(kLeastLength);
    for (int64_t i = 0; i < room; i += kWidth)
      most = greater(most, greater(load(x + i), -load(x + i)));
    const float error = round_row(x, room, level.steps[id] = greatest_lane(most) / 127, codes);
    // 2^-19 covers the float32 steps of a score.
    const double relative = query_error(level.width) + more_error + 0x1p-19;
    level.errors[id] = static_cast<float>((error + relative * (length + error)) * (1 + more_error));
  };
  for (int64_t first = begin; first < end; first += kEncodedTogether) {
    const int64_t count = std::min(kEncodedTogether, end - first);
    encoder.read(points, first, count, false);
    for (int64_t i = 0, id = first; i < count; ++i, ++id) {
      const Encoder::Row& row = encoder.row(i);
      if (is_projected()) {
        const double error = 3 * projection_error(width_, directions_);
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
        encoder_(codes, 1),
        first_room_(round_up(codes.first_.width, kTile)),
        first_(round_up(slots, kGroup) * first_room_),
        second_(codes.is_projected() ? slots * codes.second_.width : 0),
        terms_(round_up(slots, kGroup)) {
    std::fill_n(+first_, round_up(slots, kGroup) * first_room_, 0);
  }

  std::optional<Ceiling> start(int64_t slot, int64_t query) override {
    encoder_.read(problem_.queries, query, 1, true);
    const Encoder::Row& row = encoder_.row(0);
    const auto round = [&](const float* x, int64_t width, int16_t* target) {
      const auto step = static_cast<float>(row.length / query_levels(width));
      round_row(x, round_up(width, kWidth), step, target);
      return -2 * step;
    };
    Terms& terms = terms_[slot] = {0, 0, -2 * row.length, -2 * row.remainder};
    const float* leading = codes_.is_projected() ? encoder_.projection(0) : encoder_.coordinates(0);
    terms.first_step = round(leading, codes_.first_.width, first_ + slot * first_room_);
    if (const int64_t width = codes_.second_.width; codes_.is_projected())
      terms.second_step = round(encoder_.coordinates(0), width, second_ + slot * width);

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

  template <int kQueries, bool kVnni>
  void score_tiles(int64_t slot, int64_t begin, int64_t end, float* scores, int64_t ld) const {
    const Level& level = codes_.first_;
    const int64_t width = level.width, room = first_room_;
    const int16_t* x = first_ + slot * room;
    const int8_t* codes = level.codes + begin * width;
    const float *own_terms = codes_.own_terms_, *steps = level.steps, *errors = level.errors;
    const float* remainders = codes_.is_projected() ? +codes_.remainders_ : errors;
    const Terms* terms = &terms_[slot];
    for (int64_t first = begin; first < end; first += kTile, scores += kTile) {
      Words sums[kQueries][2] = {};
#pragma GCC unroll 2
      for (int64_t at = 0; at < width; at += 2, codes += 2 * kTile) {
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(codes) + 2048));
        const Words y[] = {load_codes(codes), load_codes(codes + kTile)};
#pragma GCC unroll 8
        for (int i = 0; i < kQueries; ++i) {
          const Words pair = broadcast(load_as<uint32_t>(x + i * room + at));
          for (int j = 0; j < 2; ++j) sums[i][j] = add_products<kVnni>(sums[i][j], pair, y[j]);
        }
      }
#pragma GCC unroll 2
      for (int j = 0; j < 2; ++j) {
        const int64_t at = first + j * kWidth;
        const Floats own = load(own_terms + at), step = load(steps + at);
        const Floats error = load(errors + at), remainder = load(remainders + at);
#pragma GCC unroll 8
        for (int i = 0; i < kQueries; ++i) {
          const Floats product = __builtin_convertvector(Ints(sums[i][j]), Floats) * step;
          store(scores + i * ld + j * kWidth, own + error * terms[i].length +
                                                  remainder * terms[i].remainder +
                                                  product * terms[i].first_step);
        }
      }
    }
  }

  const Codes& codes_;
  const Problem& problem_;
  Encoder encoder_;
  const int64_t first_room_;
  Buffer<int16_t> first_, second_;
  std::vector<Terms> terms_;
};

void Codes::search(const Problem& problem, const bool* excluded, int workers) const {
  const auto make = [&](int64_t slots) {
    return std::make_unique<QueryBatch>(*this, problem, slots);
  };
  screen(problem, {make, kGroup, 4096, is_projected(), excluded}, workers);
}

}  // namespace nk::neighbours
