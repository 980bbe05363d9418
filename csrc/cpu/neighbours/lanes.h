// The vector operations that the search needs beyond simd.h.
#pragma once

#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "cpu/simd.h"

namespace nk::neighbours {

constexpr int kWidth = kLanes<float>;
using Floats = Vec<float>;
using Doubles = Vec<double>;
using Ints = Vec<int32_t>;
using Words = Vec<uint32_t>;

// Both return `b` when `a` is NaN.
template <class V>
NK_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}
template <class V>
NK_INLINE V greater(V a, V b) {
  return a > b ? a : b;
}

// Turns the bits of a float into an integer that is in the same order, and back.
template <class Bits>
NK_INLINE Bits in_order(Bits bits) {
  return bits < 0 ? bits ^ std::numeric_limits<Bits>::max() : bits;
}

NK_INLINE Floats roots(Floats v) {
  for (int i = 0; i < kWidth; ++i) v[i] = std::sqrt(v[i]);
  return v;
}

template <class V>
NK_INLINE auto least_lane(V v) {
  using T = std::decay_t<decltype(v[0])>;
  constexpr int kHalf = sizeof(V) / sizeof(T) / 2;
  if constexpr (kHalf == 1) {
    return lesser<T>(v[0], v[1]);
  } else {
    Vec<T, kHalf> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return least_lane(lesser(halves[0], halves[1]));
  }
}
template <class V>
NK_INLINE auto greatest_lane(V v) {
  return -least_lane(-v);
}

NK_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<Ints>(kNumbers);
}

// One bit for each lane where a <= b.
NK_INLINE uint32_t at_most(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(a <= b));
#elif defined(__SSE2__)
  return _mm_movemask_ps(Floats(a <= b));
#else
  return sum_lanes((a <= b) & Ints{1, 2, 4, 8});
#endif
}

// Of a comparison's result.
NK_INLINE bool any_lane(Ints truths) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(truths));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(truths));
#elif defined(__SSE2__)
  return _mm_movemask_ps(Floats(truths));
#else
  return sum_lanes(truths);
#endif
}

NK_INLINE int count_lanes(uint32_t bits) {
  // Baseline x86 has no popcnt, so the counts of all sets of four lanes are digits of a constant.
  return kWidth > 4 ? __builtin_popcount(bits) : 0x4332322132212110 >> 4 * bits & 15;
}

// Writes the lanes whose bit is set next to each other, and may fill the rest of a vector.
template <class T>
NK_INLINE int store_chosen(T* target, Vec<T> v, uint32_t bits) {
#if defined(__AVX512F__)
  _mm512_storeu_si512(target, _mm512_mask_compress_epi32(__m512i(v), bits, __m512i(v)));
  return count_lanes(bits);
#elif defined(__AVX2__)
  static constexpr auto kOrders = [] {
    std::array<uint64_t, 256> orders{};
    for (int set = 0; set < 256; ++set)
      for (int lane = 7; lane >= 0; --lane)
        if (set >> lane & 1) orders[set] = orders[set] << 8 | lane;
    return orders;
  }();
  const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kOrders[bits]));
  const __m256i chosen = _mm256_permutevar8x32_epi32(__m256i(v), order);
  std::memcpy(target, &chosen, sizeof chosen);
  return count_lanes(bits);
#else
  int count = 0;
  for (int lane = 0; lane < kWidth; ++lane) {
    target[count] = v[lane];
    count += bits >> lane & 1;
  }
  return count;
#endif
}

// Keeps the scores that are at most `limit`, and their ids, and returns how many those are. Both
// lists have room for a vector more.
NK_INLINE int64_t keep_at_most(float* scores, int32_t* ids, int64_t count, float limit) {
  store(scores + count, broadcast(std::numeric_limits<float>::quiet_NaN()));
  int64_t size = 0;
  for (int64_t i = 0; i < count; i += kWidth) {
    const Floats v = load(scores + i);
    const uint32_t bits = at_most(v, broadcast(limit));
    store_chosen(ids + size, load_as<Ints>(ids + i), bits);
    size += store_chosen(scores + size, v, bits);
  }
  return size;
}

// Writes each lane as a narrower integer, which it must fit.
template <class Code>
NK_INLINE void store_narrow(Code* target, Ints v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m128i narrow =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  if (sizeof(Code) == 1) narrow = _mm_packs_epi16(narrow, narrow);
#else
  const auto narrow = __builtin_convertvector(v, Vec<Code, kWidth>);
#endif
  std::memcpy(target, &narrow, kWidth * sizeof(Code));
}

// Each lane holds two int16. Adds the two products of each lane of a and b to `sum`.
template <bool kVnni = false>
NK_INLINE Words add_products(Words sum, Words a, Words b) {
#if defined(__AVX512F__)
  if constexpr (!kVnni) return sum + Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  // Assembly, because the build's flags must not let the compiler use VNNI anywhere else.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(__AVX2__)
  return sum + Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return sum + Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const Ints low = (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16);
  return sum + Words(low) + Words((Ints(a) >> 16) * (Ints(b) >> 16));
#endif
}

inline bool has_vnni() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

// The even (or odd) blocks of kBlock lanes of a and of b, alternately.
template <int kBlock, int kOdd, int... kLane>
NK_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(
      a, b, (kLane + (kOdd - !!(kLane & kBlock)) * kBlock + !!(kLane & kBlock) * kWidth)...);
#else
  return __builtin_shuffle(
      a, b, Ints{kLane + (kOdd - !!(kLane & kBlock)) * kBlock + !!(kLane & kBlock) * kWidth...});
#endif
}

template <int kBlock = kWidth / 2>
NK_INLINE void transpose_square(Floats (&rows)[kWidth]) {
  constexpr auto kAll = std::make_integer_sequence<int, kWidth>{};
#pragma GCC unroll 16
  for (int i = 0; i < kWidth; ++i) {
    if (i & kBlock) continue;
    const Floats a = rows[i], b = rows[i + kBlock];
    rows[i] = interleave<kBlock, 0>(a, b, kAll);
    rows[i + kBlock] = interleave<kBlock, 1>(a, b, kAll);
  }
  if constexpr (kBlock > 1) transpose_square<kBlock / 2>(rows);
}

// Lane i is the sum of the lanes of rows[i]. It overwrites the rows.
template <int kBlock = kWidth / 2>
NK_INLINE Floats sum_each(Floats (&rows)[kWidth]) {
  constexpr auto kAll = std::make_integer_sequence<int, kWidth>{};
#pragma GCC unroll 8
  for (int i = 0; i < kBlock; ++i)
    rows[i] = interleave<kBlock, 0>(rows[i], rows[i + kBlock], kAll) +
              interleave<kBlock, 1>(rows[i], rows[i + kBlock], kAll);
  if constexpr (kBlock > 1) return sum_each<kBlock / 2>(rows);
  return rows[0];
}

// As many doubles as a vector has floats.
struct Wide {
  Doubles low, high;
};
using HalfFloats = Vec<float, kLanes<double>>;

NK_INLINE Doubles to_doubles(HalfFloats v) {
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(v);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(v);
#elif defined(__SSE2__)
  return _mm_cvtps_pd(__m128(_mm_set_sd(bit_cast<double>(v))));
#else
  return __builtin_convertvector(v, Doubles);
#endif
}

NK_INLINE Floats to_floats(Wide v) {
  const HalfFloats halves[] = {__builtin_convertvector(v.low, HalfFloats),
                               __builtin_convertvector(v.high, HalfFloats)};
#if defined(__AVX512F__)
  return _mm512_insertf32x8(_mm512_castps256_ps512(halves[0]), halves[1], 1);
#elif defined(__AVX2__)
  return _mm256_set_m128(halves[1], halves[0]);
#else
  return Floats{halves[0][0], halves[0][1], halves[1][0], halves[1][1]};
#endif
}

// The first `count` >= 1 elements; the other lanes are zero.
template <class T>
NK_INLINE Wide load_wide(const T* source, int64_t count = kWidth) {
  constexpr int kHalf = kLanes<double>;
  if constexpr (std::is_same_v<T, double>) {
    return {load_some(source, count),
            count > kHalf ? load_some(source + kHalf, count - kHalf) : Doubles{}};
  } else {
    if (std::is_same_v<T, float> && count >= kWidth)
      return {to_doubles(load_as<HalfFloats>(source)),
              to_doubles(load_as<HalfFloats>(source + kHalf))};
    const auto halves = bit_cast<std::array<HalfFloats, 2>>(load_some(source, count));
    return {to_doubles(halves[0]), to_doubles(halves[1])};
  }
}

NK_INLINE void store_wide(double* target, Wide v) {
  store(target, v.low), store(target + kLanes<double>, v.high);
}

}  // namespace nk::neighbours
