// The Gaussian stream that python_fallback/add_noise.py defines, for scalars, SIMD vectors and
// CUDA.
//
// Element 128·block + 32·word + 16·half + lane is that half (cosine, sine) of the Box-Muller pair
// from that word of Philox4x32-10(counter = (16·block + lane, step), key = seed).
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__CUDACC__)
#define NK_PHILOX_INLINE __host__ __device__ __forceinline__
#else
#define NK_PHILOX_INLINE inline __attribute__((always_inline))
#endif

namespace nk::philox {

constexpr int kLanes = 16;
constexpr int kBlock = 8 * kLanes;
constexpr uint32_t kGolden = 0x9E3779B9;

// The operations that differ between scalars and vectors. `Ops` below is this or a vector version.
struct Scalar {
  using Word = uint32_t;  // of a counter; only its low 32 bits matter
  using Bits = uint32_t;
  using Int = int32_t;
  using Float = float;

  static NK_PHILOX_INLINE void multiply(Word word, uint32_t factor, Word& high, Word& low) {
    const uint64_t product = uint64_t{word} * factor;
    high = static_cast<Word>(product >> 32);
    low = static_cast<Word>(product);
  }
  static NK_PHILOX_INLINE Float to_float(Int value) { return static_cast<Float>(value); }
  static NK_PHILOX_INLINE Float root(Float value) { return sqrtf(value); }
};

template <class To, class From>
NK_PHILOX_INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Turns N counters into random words in place. Their rounds are interleaved to hide latency.
template <class Ops, int N>
NK_PHILOX_INLINE void encrypt(typename Ops::Word (&counters)[N][4], uint64_t seed) {
  uint32_t key0 = static_cast<uint32_t>(seed), key1 = static_cast<uint32_t>(seed >> 32);
#if !defined(__CUDACC__)
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    for (auto& c : counters) {
      typename Ops::Word high0, low0, high1, low1;
      Ops::multiply(c[0], 0xD2511F53, high0, low0);
      Ops::multiply(c[2], 0xCD9E8D57, high1, low1);
      c[0] = high1 ^ c[1] ^ key0;
      c[1] = low1;
      c[2] = high0 ^ c[3] ^ key1;
      c[3] = low0;
    }
    key0 += kGolden;
    key1 += 0xBB67AE85;
  }
}

// Two normals from one word. The polynomials are Chebyshev interpolants, good to float32's
// rounding.
template <class Ops>
NK_PHILOX_INLINE void box_muller(typename Ops::Bits word, typename Ops::Float& cosine,
                                 typename Ops::Float& sine) {
  using Bits = typename Ops::Bits;
  using Int = typename Ops::Int;
  using Float = typename Ops::Float;

  // The uniform is 2^exponent · (1 + f), with 1 + f in [√½, √2).
  constexpr int32_t kRootHalf = 0x3F3504F3;
  const Int split =
      same_bits<Int>(Ops::to_float(same_bits<Int>(word >> 1 | 1))) - (kRootHalf + (31 << 23));
  const Float exponent = Ops::to_float(split >> 23);
  const Float f = same_bits<Float>((split & 0x7FFFFF) + kRootHalf) - 1.0f;
  Float slope = 0.197907016f * f - 0.322524965f;  // of −2·log(1 + f) from 0
  slope = (slope * f + 0.345564127f) * f - 0.398266971f;
  slope = (slope * f + 0.499378145f) * f - 0.666692138f;
  slope = (slope * f + 1.00000751f) * f - 1.99999988f;
  const Float radius = Ops::root(slope * f - 1.38629436f * exponent);

  // Half a turn brings the angle into [−π/2, π/2), and changes both signs.
  const Bits turn = word * kGolden;
  const Bits sign = (turn + 0x40000000u) & 0x80000000u;
  const Float length = same_bits<Float>(same_bits<Bits>(radius) ^ sign);
  const Float x = Ops::to_float(same_bits<Int>(turn + turn)) * 7.31459040e-10f;  // π / 2³²
  const Float xx = x * x;
  const Float even = (2.31524173e-5f * xx - 1.38536294e-3f) * xx + 4.16635722e-2f;
  const Float odd = (2.60510774e-6f * xx - 1.98090172e-4f) * xx + 8.33304971e-3f;
  cosine = length * ((even * xx - 0.499999046f) * xx + 0.99999994f);
  sine = length * x * ((odd * xx - 0.166666582f) * xx + 1.0f);
}

// The eight normals of counter 16·block + lane: z[i] is element 128·block + 16·i + lane.
NK_PHILOX_INLINE void normals(uint64_t counter, uint64_t seed, uint64_t step, float (&z)[8]) {
  uint32_t words[1][4] = {{static_cast<uint32_t>(counter), static_cast<uint32_t>(counter >> 32),
                           static_cast<uint32_t>(step), static_cast<uint32_t>(step >> 32)}};
  encrypt<Scalar>(words, seed);
  for (int i = 0; i < 4; ++i) box_muller<Scalar>(words[0][i], z[2 * i], z[2 * i + 1]);
}

}  // namespace nk::philox
