// Vectors of the widest size that this build targets, and loads and stores of torch's float types.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#if defined(__SSE2__)
// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "cpu/view.h"

#define NK_INLINE inline __attribute__((always_inline))

namespace nk {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// The type that sums of T are kept in.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class To, class From>
NK_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
NK_INLINE V load_as(const void* source) {
  V v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

template <class T>
NK_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};
}

template <class V>
NK_INLINE auto sum_lanes(V v) {
  using T = std::decay_t<decltype(v[0])>;
  constexpr int kHalf = sizeof(V) / sizeof(T) / 2;
  if constexpr (kHalf == 1) {
    return v[0] + v[1];
  } else {
    Vec<T, kHalf> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return sum_lanes(halves[0] + halves[1]);
  }
}

using HalfBits = Vec<uint16_t, kLanes<float>>;

NK_INLINE Vec<float> load(const float* source) { return load_as<Vec<float>>(source); }
NK_INLINE Vec<double> load(const double* source) { return load_as<Vec<double>>(source); }

NK_INLINE Vec<float> load(const BFloat16* source) {
#if defined(__AVX512F__)
  const auto bits = Vec<uint32_t>(_mm512_cvtepu16_epi32(load_as<__m256i>(source)));
#elif defined(__AVX2__)
  const auto bits = Vec<uint32_t>(_mm256_cvtepu16_epi32(load_as<__m128i>(source)));
#else
  const auto bits = __builtin_convertvector(load_as<HalfBits>(source), Vec<uint32_t>);
#endif
  return Vec<float>(bits << 16);
}

NK_INLINE Vec<float> load(const Float16* source) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load_as<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_as<__m128i>(source));
#else
  const auto bits = __builtin_convertvector(load_as<HalfBits>(source), Vec<uint32_t>);
  const auto magnitude = (bits & 0x7fff) << 13;
  const auto finite = Vec<uint32_t>(Vec<float>(magnitude) * 0x1p112f);
  const auto wide = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite;
  return Vec<float>(wide | (bits & 0x8000) << 16);
#endif
}

NK_INLINE void store(float* target, Vec<float> v) { std::memcpy(target, &v, sizeof v); }
NK_INLINE void store(double* target, Vec<double> v) { std::memcpy(target, &v, sizeof v); }

NK_INLINE void store(BFloat16* target, Vec<float> v) {
  const auto bits = Vec<uint32_t>(v);
  const auto rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const auto half = __builtin_convertvector(v == v ? rounded : bits >> 16 | 0x40, HalfBits);
  std::memcpy(target, &half, sizeof half);
}

NK_INLINE void store(Float16* target, Vec<float> v) {
#if defined(__AVX512F__)
  const auto half = _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const auto half = _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  const auto bits = Vec<uint32_t>(v), magnitude = bits & 0x7fffffff;
  const auto normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding 0.5 rounds to a multiple of 2^-24, the spacing of float16's subnormals.
  const auto subnormal = Vec<uint32_t>(Vec<float>(magnitude) + 0.5f) - 0x3f000000;
  auto narrow = magnitude < 0x38800000 ? subnormal : normal;
  narrow = magnitude >= 0x47800000 ? broadcast<uint32_t>(0x7c00) : narrow;
  narrow = magnitude > 0x7f800000 ? broadcast<uint32_t>(0x7e00) : narrow;
  const auto half = __builtin_convertvector(narrow | (bits >> 16 & 0x8000), HalfBits);
#endif
  std::memcpy(target, &half, sizeof half);
}

#if defined(__AVX2__)
NK_INLINE __m256i first_bytes(int bytes) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes),
                            _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}
#endif

// The first `count` elements, `stride` apart; the other lanes are zero.
template <class T>
NK_INLINE Vec<Acc<T>> load_some(const T* source, int64_t count, int64_t stride = 1) {
  constexpr int kCount = kLanes<Acc<T>>;
  if (stride == 1 && count >= kCount) return load(source);
#if defined(__AVX512F__)
  if (stride == 1) {
    const __m512i bytes = _mm512_maskz_loadu_epi8((1ull << count * sizeof(T)) - 1, source);
    T lanes[kCount];
    std::memcpy(lanes, &bytes, sizeof lanes);
    return load(lanes);
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) >= 4)
    if (stride == 1)
      return Vec<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(source),
                                       first_bytes(count * sizeof(T))));
#endif
  T lanes[kCount] = {};
  for (int i = 0; i < kCount && i < count; ++i) lanes[i] = source[i * stride];
  return load(lanes);
}

template <class T>
NK_INLINE void store_some(T* target, Vec<Acc<T>> v, int64_t count, int64_t stride = 1) {
  constexpr int kCount = kLanes<Acc<T>>;
  if (stride == 1 && count >= kCount) return store(target, v);
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>)
    if (stride == 1) return _mm512_mask_storeu_ps(target, (1u << count) - 1, v);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>)
    if (stride == 1) return _mm256_maskstore_ps(target, first_bytes(count * sizeof(T)), v);
#endif
  T lanes[kCount];
  store(lanes, v);
  for (int i = 0; i < kCount && i < count; ++i) target[i * stride] = lanes[i];
}

// Calls body with a value of the element type that `dtype` names.
template <class Body>
decltype(auto) with_float_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat16:
      return body(Float16{});
    default:
      throw std::invalid_argument("expected a floating-point tensor");
  }
}

}  // namespace nk
