#include "cpu/neighbours/panels.h"

#include "cpu/neighbours/rows.h"

namespace nk::neighbours {
namespace {

// The length of every chunk in steps: its features fit int16, and its dot products int32.
constexpr float kLevels = 32760;
// Keeps steps and their products normal numbers.
constexpr float kLeastLength = 0x1p-40f;

int64_t chunks_in(int64_t width) { return std::max<int64_t>(1, ceil_div(width, Panels::kChunk)); }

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

}  // namespace

Panels::Panels(int64_t capacity, int64_t width)
    : capacity_(round_up(capacity, kTileColumns)),
      width_(width),
      chunks_(chunks_in(width)),
      words_(capacity_ * ceil_div(width, 2)),
      steps_(capacity_ * chunks_),
      squared_norms_(capacity_) {}

Bound::Error Panels::error(int64_t width) {
  // Each feature moves by at most half a step; 0.52 covers the float32 roundings on the way there.
  const float relative = 0.52f * std::sqrt(static_cast<float>(std::min(width, kChunk))) / kLevels;
  const auto chunks = static_cast<float>(chunks_in(width));
  return {relative + 0x1p-22f, kLeastLength * std::sqrt(chunks), (4 * chunks + 8) * 0x1p-24f};
}

template <class T, bool kUnit>
void Panels::pack_panel(const Points& points, const Quantiser& quantiser, int64_t first,
                        int64_t count, int64_t slot) {
  Floats squared_norm = lane_numbers() < static_cast<int>(count) ? Floats{} : broadcast(kNaN);
  const T* rows[kWidth];
  for (int i = 0; i < kWidth; ++i) rows[i] = points.row<T>(first + std::min<int64_t>(i, count - 1));
  Unit units[kWidth] = {};
  for (int i = 0; kUnit && i < kWidth; ++i)
    units[i] = unit_of(points, first + std::min<int64_t>(i, count - 1));
  const double scale = quantiser.scale;
  const auto ahead = static_cast<uintptr_t>(kWidth * points.ld) * sizeof(T);
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    const int64_t size = features(chunk);
    Floats columns[kChunk], squares[2] = {broadcast(kLeastLength * kLeastLength), {}};
    const auto read = [&](int64_t at, int64_t left) __attribute__((always_inline)) {
      const int64_t column = chunk * kChunk + at;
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

    const Floats step = roots(squares[0] + squares[1]) * (1 / kLevels);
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
  }
  store(squared_norms_ + slot, squared_norm);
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

template <bool kVnni>
void Panels::score_chunk(int64_t chunk, int64_t row, const Panels& columns, int64_t begin,
                         int64_t end, float* scores, int64_t ld) const {
  const int64_t words = ceil_div(features(chunk), 2) * kWidth;
  const uint32_t* left = panel(chunk, row - row % kWidth) + row % kWidth;
  const uint32_t* right = columns.panel(chunk, begin);
  const float* steps = columns.steps_ + chunk * columns.capacity_;
  const float* norms = columns.squared_norms_;
  float row_steps[kTileRows], row_norms[kTileRows];
  for (int i = 0; i < kTileRows; ++i) {
    row_steps[i] = -2 * steps_[chunk * capacity_ + row + i];
    row_norms[i] = squared_norms_[row + i];
  }
  for (int64_t column = begin; column < end; column += kTileColumns) {
    Words sums[kTileRows][2] = {};
    for (int64_t at = 0; at < words; at += kWidth) {
      const Words b[] = {load_as<Words>(right + at), load_as<Words>(right + words + at)};
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        const Words a = broadcast(left[at + i]);
        sums[i][0] = add_products<kVnni>(sums[i][0], a, b[0]);
        sums[i][1] = add_products<kVnni>(sums[i][1], a, b[1]);
      }
    }
#pragma GCC unroll 2
    for (int j = 0; j < 2; ++j) {
      const Floats step = load(steps + column + j * kWidth);
      const Floats norm = load(norms + column + j * kWidth);
#pragma GCC unroll 8
      for (int i = 0; i < kTileRows; ++i) {
        float* target = scores + i * ld + j * kWidth;
        const Floats dot = __builtin_convertvector(Ints(sums[i][j]), Floats) * step;
        store(target, (chunk ? load(target) : norm + row_norms[i]) + dot * row_steps[i]);
      }
    }
    right += 2 * words;
    scores += kTileColumns;
  }
}

void Panels::score(int64_t row, const Panels& columns, int64_t begin, int64_t end, float* scores,
                   int64_t ld) const {
  const auto kernel = has_vnni() ? &Panels::score_chunk<true> : &Panels::score_chunk<false>;
  for (int64_t chunk = 0; chunk < chunks_; ++chunk)
    (this->*kernel)(chunk, row, columns, begin, end, scores, ld);
}

}  // namespace nk::neighbours
