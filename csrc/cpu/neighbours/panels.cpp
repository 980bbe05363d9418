#include "cpu/neighbours/panels.h"

#include "cpu/neighbours/rows.h"

namespace nk::neighbours {
namespace {

// The length of every chunk in steps: its features fit int16, and its dot products int32.
constexpr float kLevels = 32760;
// Keeps steps and their products normal numbers.
constexpr float kLeastLength = 0x1p-40f;

int64_t chunks_in(int64_t width, int64_t chunk) {
  return std::max<int64_t>(1, ceil_div(width, chunk));
}

template <class V, class Real>
NK_INLINE V to_coordinates(V x, Real scale, V origin) {
  const V extent = broadcast<Real>(Quantiser::kExtent);
  return greater(lesser(x * scale - origin, extent), -extent) + x * 0;  // NaN unless x is finite
}

template <bool kUnit, class T>
NK_INLINE Floats load_coordinates(const T* source, int64_t count, const Unit& unit, double scale,
                                  Wide origin) {
  if constexpr (kUnit || std::is_same_v<T, double>) {
    Wide x = load_wide(source, count);
    if constexpr (kUnit && std::is_same_v<T, double>) x.low *= unit.power, x.high *= unit.power;
    if constexpr (kUnit) x.low *= unit.inverse, x.high *= unit.inverse;
    return to_floats(
        {to_coordinates(x.low, scale, origin.low), to_coordinates(x.high, scale, origin.high)});
  } else {
    return to_coordinates(load_some(source, count), static_cast<float>(scale), to_floats(origin));
  }
}

// The low bits of the sum are the nearest integer.
NK_INLINE Words round_to_int16(Floats v) { return Words(v + 0x1.8p23f) & 0xffff; }

// `left` is kTileRows lanes of a panel, and `right` two panels of `words` each.
template <bool kVnni>
NK_INLINE void add_tile(const uint32_t* left, const uint32_t* right, int64_t words,
                        Words (&sums)[kTileRows][2]) {
  for (int64_t at = 0; at < words; at += kWidth) {
    const Words b[] = {load_as<Words>(right + at), load_as<Words>(right + words + at)};
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
      const Words a = broadcast(left[at + i]);
      sums[i][0] = add_products<kVnni>(sums[i][0], a, b[0]);
      sums[i][1] = add_products<kVnni>(sums[i][1], a, b[1]);
    }
  }
}

}  // namespace

Panels::Panels(int64_t capacity, int64_t width, int64_t chunk)
    : capacity_(round_up(capacity, kTileColumns)),
      width_(width),
      chunk_(chunk),
      chunks_(chunks_in(width, chunk)),
      words_(capacity_ * ceil_div(width, 2)),
      steps_(capacity_ * chunks_),
      squared_norms_(capacity_ * chunks_) {}

Bound::Error Panels::error(const Quantiser& quantiser, int64_t width, int64_t chunk) {
  // Each feature moves by at most half a step; 0.52 covers the float32 roundings on the way there.
  const float relative = 0.52f * std::sqrt(static_cast<float>(std::min(width, chunk))) / kLevels;
  const auto chunks = static_cast<float>(chunks_in(width, chunk));
  return {quantiser.tie_break ? 0 : relative + 0x1p-22f, kLeastLength * std::sqrt(chunks),
          (4 * chunks + 8) * 0x1p-24f};
}

template <class T, bool kUnit>
void Panels::pack_panel(const Points& points, const Quantiser& quantiser, int64_t first,
                        int64_t count, int64_t slot) {
  Floats squared_norm = lane_numbers() < static_cast<int>(count) ? Floats{} : broadcast(kNaN);
  squared_norm += __builtin_convertvector(lane_numbers() + static_cast<int32_t>(first), Floats) *
                  quantiser.tie_break;
  const T* rows[kWidth];
  for (int i = 0; i < kWidth; ++i) rows[i] = points.row<T>(first + std::min<int64_t>(i, count - 1));
  Unit units[kWidth] = {};
  for (int i = 0; kUnit && i < kWidth; ++i)
    units[i] = unit_of(points, first + std::min<int64_t>(i, count - 1));
  const double scale = quantiser.scale;
  const auto ahead = static_cast<uintptr_t>(kWidth * points.ld) * sizeof(T);
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    const int64_t size = features(chunk);
    Floats columns[kLongestChunk], squares[2] = {broadcast(kLeastLength * kLeastLength), {}};
    const auto read = [&](int64_t at, int64_t left) __attribute__((always_inline)) {
      const int64_t column = chunk * chunk_ + at;
      const Wide origin = load_wide(quantiser.origin + column);
      Floats square[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(rows[i] + column) + ahead));
        square[i] = load_coordinates<kUnit>(rows[i] + column, left, units[i], scale, origin);
      }
      transpose_square(square);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        columns[at + i] = square[i];
        squares[i % 2] += square[i] * square[i];
      }
    };
    int64_t at = 0;
    for (; at + kWidth <= size; at += kWidth) read(at, kWidth);
    if (at < size) read(at, size - at);

    const Floats norm = roots(squares[0] + squares[1]);
    const Floats step = quantiser.tie_break ? 1 + norm * 0 : norm * (1 / kLevels);
    const Floats inverse = 1 / step;
    uint32_t* target = panel(chunk, slot);
    Words length{};
    for (int64_t i = 0; i < size; i += 2, target += kWidth) {
      const Words pair =
          round_to_int16(columns[i] * inverse) | round_to_int16(columns[i + 1] * inverse) << 16;
      length = add_products(length, pair, pair);
      std::memcpy(target, &pair, sizeof pair);
    }
    store(steps_ + chunk * capacity_ + slot, step);
    squared_norm += __builtin_convertvector(Ints(length), Floats) * (step * step);
    store(squared_norms_ + chunk * capacity_ + slot, squared_norm);
  }
}

void Panels::pack(const Points& points, const Quantiser& quantiser, int64_t begin, int64_t end,
                  int64_t slot) {
  with_float_type(points.dtype, [&](auto element) {
    using T = decltype(element);
    const auto pack = quantiser.unit ? &Panels::pack_panel<T, true> : &Panels::pack_panel<T, false>;
    for (int64_t i = 0; i < round_up(end - begin, kTileColumns); i += kWidth)
      (this->*pack)(points, quantiser, begin + i, std::min<int64_t>(kWidth, end - begin - i),
                    slot + i);
  });
}

template <bool kVnni, bool kFirst>
void Panels::score_chunk(int64_t chunk, int64_t row, const Panels& columns, int64_t begin,
                         int64_t end, float* scores, int64_t ld) const {
  const int64_t words = ceil_div(features(chunk), 2) * kWidth;
  const uint32_t* left = panel(chunk, row - row % kWidth) + row % kWidth;
  const uint32_t* right = columns.panel(chunk, begin);
  const float* steps = columns.steps_ + chunk * columns.capacity_;
  const float* norms = columns.squared_norms();
  float row_steps[kTileRows], row_norms[kTileRows];
  for (int i = 0; i < kTileRows; ++i) {
    row_steps[i] = -2 * steps_[chunk * capacity_ + row + i];
    row_norms[i] = squared_norms()[row + i];
  }
  for (int64_t column = begin; column < end; column += kTileColumns) {
    Words sums[kTileRows][2] = {};
    add_tile<kVnni>(left, right, words, sums);
#pragma GCC unroll 2
    for (int j = 0; j < 2; ++j) {
      const Floats step = load(steps + column + j * kWidth);
      const Floats norm = load(norms + column + j * kWidth);
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        const Floats dot = __builtin_convertvector(Ints(sums[i][j]), Floats) * step;
        float* target = scores + i * ld + j * kWidth;
        store(target, (kFirst ? norm + row_norms[i] : load(target)) + dot * row_steps[i]);
      }
    }
    right += 2 * words;
    scores += kTileColumns;
  }
}

void Panels::score(int64_t row, const Panels& columns, int64_t begin, int64_t end, float* scores,
                   int64_t ld) const {
  const auto first =
      has_vnni() ? &Panels::score_chunk<true, true> : &Panels::score_chunk<false, true>;
  const auto next =
      has_vnni() ? &Panels::score_chunk<true, false> : &Panels::score_chunk<false, false>;
  for (int64_t chunk = 0; chunk < chunks_; ++chunk)
    (this->*(chunk ? next : first))(chunk, row, columns, begin, end, scores, ld);
}

template <bool kVnni, bool kBothEnds>
void Panels::list_near_with(int64_t row, const Panels& columns, int64_t begin, int64_t end,
                            const float* row_limits, const float* column_limits, Hits& hits) const {
  // Each chunk takes the tiles that the one before has left. They are noted without a branch, as
  // which of them are left is a coin toss.
  constexpr int kMostTiles = 32;
  Floats products[kMostTiles][kTileRows][2];  // -2·x·y so far
  std::fill_n(hits.counts, kTileRows, 0);
  for (; begin < end; begin += kMostTiles * kTileColumns) {
    int tiles[kMostTiles],
        count = std::min<int64_t>(kMostTiles, ceil_div(end - begin, kTileColumns));
    for (int tile = 0; tile < count; ++tile) tiles[tile] = tile;
    const auto limit = [&](int i, int64_t column) __attribute__((always_inline)) {
      const Floats own = broadcast(row_limits[i]);
      return kBothEnds ? greater(own, load(column_limits + column)) : own;
    };
    for (int64_t chunk = 0; chunk < chunks_ && count; ++chunk) {
      const int64_t pairs = ceil_div(features(chunk), 2);
      const uint32_t* left = panel(chunk, row - row % kWidth) + row % kWidth;
      const uint32_t* right = columns.panel(chunk, 0);
      const float *row_steps = steps_ + chunk * capacity_ + row,
                  *row_norms = squared_norms_ + chunk * capacity_ + row;
      const float* steps = columns.steps_ + chunk * columns.capacity_;
      const float* norms = columns.squared_norms_ + chunk * columns.capacity_;
      const auto pass = [&](auto is_first) __attribute__((always_inline)) {
        int left_over = 0;
        for (int place = 0; place < count; ++place) {
          const int tile = tiles[left_over] = tiles[place];
          const int64_t column = begin + tile * kTileColumns;
          Words sums[kTileRows][2] = {};
          add_tile<kVnni>(left, right + column * pairs, pairs * kWidth, sums);
          Ints near{};
#pragma GCC unroll 2
          for (int j = 0; j < 2; ++j) {
            const int64_t at = column + j * kWidth;
            const Floats step = -2 * load(steps + at), norm = load(norms + at);
#pragma GCC unroll 8
            for (int i = 0; i < kTileRows; ++i) {
              Floats sum = __builtin_convertvector(Ints(sums[i][j]), Floats) * step * row_steps[i];
              if (!is_first) sum += products[tile][i][j];
              products[tile][i][j] = sum;
              near |= (norm + row_norms[i]) + sum <= limit(i, at);
            }
          }
          left_over += any_lane(near);
        }
        count = left_over;
      };
      chunk ? pass(std::false_type{}) : pass(std::true_type{});
    }
    for (int place = 0; place < count; ++place)
      for (int j = 0; j < 2; ++j) {
        const int64_t at = begin + tiles[place] * kTileColumns + j * kWidth;
        const Floats norm = load(columns.squared_norms() + at);
        for (int i = 0; i < kTileRows; ++i) {
          const Floats score = (norm + squared_norms()[row + i]) + products[tiles[place]][i][j];
          hits.counts[i] +=
              store_chosen(hits.slots + i * hits.ld + hits.counts[i],
                           lane_numbers() + static_cast<int32_t>(at), at_most(score, limit(i, at)));
        }
      }
  }
}

void Panels::list_near(int64_t row, const Panels& columns, int64_t begin, int64_t end,
                       const float* row_limits, const float* column_limits, Hits& hits) const {
  const auto list = column_limits ? (has_vnni() ? &Panels::list_near_with<true, true>
                                                : &Panels::list_near_with<false, true>)
                                  : (has_vnni() ? &Panels::list_near_with<true, false>
                                                : &Panels::list_near_with<false, false>);
  (this->*list)(row, columns, begin, end, row_limits, column_limits, hits);
}

}  // namespace nk::neighbours
