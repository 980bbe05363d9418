#include "cpu/clipping/gemm.h"

namespace nk {
namespace {

template <class T>
struct Tile {
  Indexed<T> a;
  const T* b;
  T* c;
  int64_t b_ld, c_ld, rows, columns, depth;
  bool accumulate;
  const char* ahead = nullptr;
  int64_t pace = 0;
};

template <class T, int kRows, int kVectors>
__attribute__((noinline)) void multiply_tile(const Tile<T>& tile) {
  constexpr int L = kLanes<T>;
  const T* rows[kRows];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
    const int64_t row = std::min<int64_t>(i, tile.rows - 1);
    rows[i] = tile.a.data + tile.a.rows[row];
    // Opaque, so that each row keeps a register and an element's address costs no instruction.
    asm("" : "+r"(rows[i]));
    for (int v = 0; v < kVectors; v += 64 / kVectorBytes)
      __builtin_prefetch(tile.c + row * tile.c_ld + v * L, 1);
  }
  Vec<T> sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vec<T>{};

  const T* b = tile.b;
  const int64_t* end = tile.a.steps + tile.depth;
  const auto add_step = [&](const int64_t* step) __attribute__((always_inline)) {
    Vec<T> right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = load(b + v * L);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const Vec<T> left = broadcast(rows[i][*step]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[i][v] += left * right[v];
    }
    b += tile.b_ld;
  };
  if (const char* ahead = tile.ahead) {
    for (const int64_t* step = tile.a.steps; step != end; ++step, ahead += tile.pace) {
      fetch_line(ahead);
      add_step(step);
    }
  } else {
    for (const int64_t* step = tile.a.steps; step != end; ++step) add_step(step);
  }

  const int64_t height = tile.rows, last_lanes = tile.columns - (kVectors - 1) * L;
  const int64_t ld = tile.c_ld;
  const bool accumulate = tile.accumulate;
  T* c = tile.c;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i, c += ld) {
    if (i >= height) break;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int64_t lanes = v < kVectors - 1 ? L : last_lanes;
      store_some(c + v * L, accumulate ? sums[i][v] + load_some(c + v * L, lanes) : sums[i][v],
                 lanes);
    }
  }
}

template <class T, int kVectors = kTileVectors>
NK_INLINE void dispatch(const Tile<T>& tile) {
  if constexpr (kVectors > 1)
    if (tile.columns <= (kVectors - 1) * kLanes<T>) return dispatch<T, kVectors - 1>(tile);
  if (tile.rows > 4) return multiply_tile<T, 6, kVectors>(tile);
  if (tile.rows > 2) return multiply_tile<T, 4, kVectors>(tile);
  multiply_tile<T, 2, kVectors>(tile);
}

}  // namespace

template <class T>
void multiply(const Product& product, const Indexed<T>& a, const Block<T>& b, T* c, int64_t ld) {
  constexpr int L = kLanes<T>;
  Tile<T> tile{a, nullptr, nullptr, b.ld(), ld, 0, 0, product.depth, product.accumulate};
  if (product.lookahead) tile.pace = product.lookahead->pace();
  for (int64_t j = 0, width; j < product.columns; j += width) {
    const int64_t left = product.columns - j;
    width = std::min(left, even_block(left, kTileVectors * L, L));
    tile.b = b.data() + j;
    for (int64_t i = product.lower ? j : 0; i < product.rows; i += kTileRows) {
      tile.rows = std::min<int64_t>(kTileRows, product.rows - i);
      tile.columns = product.lower ? std::min(width, round_up(i + tile.rows - j, L)) : width;
      tile.a.rows = a.rows + i;
      tile.c = c + i * ld + j;
      if (product.lookahead) tile.ahead = product.lookahead->take(tile.depth);
      dispatch(tile);
    }
  }
}

template void multiply(const Product&, const Indexed<float>&, const Block<float>&, float*, int64_t);
template void multiply(const Product&, const Indexed<double>&, const Block<double>&, double*,
                       int64_t);

}  // namespace nk
