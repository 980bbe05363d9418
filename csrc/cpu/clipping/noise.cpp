#include "cpu/clipping/noise.h"

#include "cpu/buffer.h"
#include "cpu/clipping/kernels.h"
#include "cpu/clipping/work.h"
#include "philox.h"

namespace nk {
namespace {

// A counter's word sits in the low half of a 64-bit lane, where the widening multiply reads it.
struct VectorOps {
  using Word = Vec<uint64_t>;
  using Bits = Vec<uint32_t>;
  using Int = Vec<int32_t>;
  using Float = Vec<float>;

  static NK_INLINE void multiply(Word word, uint32_t factor, Word& high, Word& low) {
#if defined(__AVX512F__)
    low = Word(_mm512_mul_epu32(__m512i(word), _mm512_set1_epi64(factor)));
#elif defined(__AVX2__)
    low = Word(_mm256_mul_epu32(__m256i(word), _mm256_set1_epi64x(factor)));
#elif defined(__SSE2__)
    low = Word(_mm_mul_epu32(__m128i(word), _mm_set1_epi64x(factor)));
#else
    low = (word & 0xFFFFFFFF) * factor;
#endif
    high = low >> 32;
  }

  static NK_INLINE Float to_float(Int v) { return __builtin_convertvector(v, Float); }

  static NK_INLINE Float root(Float v) {
#if defined(__AVX512F__)
    return _mm512_sqrt_ps(v);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(v);
#elif defined(__SSE2__)
    return _mm_sqrt_ps(v);
#else
    for (int i = 0; i < kLanes<float>; ++i) v[i] = std::sqrt(v[i]);
    return v;
#endif
  }
};

constexpr int L = kLanes<float>;
constexpr int kVectorsAtOnce = 2;  // of 32-bit words, each made of even and of odd counters
constexpr int kBlocksAtOnce = 4;
constexpr int64_t kBatch = kBlocksAtOnce * philox::kBlock;
constexpr int64_t kTaskElements = 32768;

// z[0, kBatch): the elements from the start of `block` on.
void draw(uint64_t block, uint64_t seed, uint64_t step, float* z) {
  using Word = VectorOps::Word;
  constexpr int kCounters = kBlocksAtOnce * philox::kLanes;
  Word even{};
  for (int i = 0; i < L / 2; ++i) even[i] = 2 * i;
  Vec<uint32_t> words[kCounters / L][4];
#pragma GCC unroll 1
  for (int first = 0; first < kCounters / L; first += kVectorsAtOnce) {
    Word counters[2 * kVectorsAtOnce][4];
    for (int i = 0; i < 2 * kVectorsAtOnce; ++i) {
      counters[i][0] = even + (block * philox::kLanes + (first + i / 2) * L + i % 2);
      counters[i][1] = counters[i][0] >> 32;
      counters[i][2] = broadcast(step);
      counters[i][3] = broadcast(step >> 32);
    }
    philox::encrypt<VectorOps>(counters, seed);
    for (int i = 0; i < kVectorsAtOnce; ++i)
      for (int w = 0; w < 4; ++w)
        words[first + i][w] =
            Vec<uint32_t>((counters[2 * i][w] & 0xFFFFFFFF) | counters[2 * i + 1][w] << 32);
  }
#pragma GCC unroll 1
  for (int i = 0; i < kCounters / L; ++i) {
    float* lane = z + i * L / philox::kLanes * philox::kBlock + i * L % philox::kLanes;
    for (int w = 0; w < 4; ++w) {
      Vec<float> cosine, sine;
      philox::box_muller<VectorOps>(words[i][w], cosine, sine);
      store(lane + 2 * w * philox::kLanes, cosine);
      store(lane + (2 * w + 1) * philox::kLanes, sine);
    }
  }
}

template <class T>
void scale_and_add(T* values, const float* z, int64_t count, Acc<T> scale, Acc<T> deviation) {
  constexpr int kCount = kLanes<Acc<T>>;
  const auto noise = [&](int64_t i) {
    return deviation * __builtin_convertvector(load_as<Vec<float, kCount>>(z + i), Vec<Acc<T>>);
  };
  int64_t i = 0;
  for (; i + kCount <= count; i += kCount) {
    __builtin_prefetch(values + i + kBatch, 1);  // arrives while the next batch is drawn
    store(values + i, scale * load(values + i) + noise(i));
  }
  if (i < count)
    store_some(values + i, scale * load_some(values + i, count - i) + noise(i), count - i);
}

}  // namespace

void Noise::add(Data values, int64_t count, double scale, double deviation, uint64_t offset) const {
  alignas(64) float z[kBatch + L] = {};
  with_float_type(values.dtype, [&](auto type) {
    for (int64_t done = 0; done < count;) {
      const int64_t skipped = (offset + done) % philox::kBlock;
      const int64_t length = std::min(count - done, kBatch - skipped);
      if (deviation != 0) draw((offset + done) / philox::kBlock, seed_, step_, z);
      scale_and_add(values.as<decltype(type)>() + done, z + skipped, length, scale, deviation);
      done += length;
    }
  });
}

void add_noise(const Views& tensors, const std::vector<double>& scales,
               const std::vector<double>& stds, const Sizes& offsets, const View& state) {
  const Noise noise(state);
  const auto boxes_of = [&](size_t t) {
    return Boxes(axes_of(tensors[t]).merged(), kTaskElements);
  };
  std::vector<std::pair<size_t, int64_t>> tasks;
  double elements = 0;
  for (size_t t = 0; t < tensors.size(); ++t) {
    if (is_empty(tensors[t]) || (scales[t] == 1 && stds[t] == 0)) continue;
    const Boxes boxes = boxes_of(t);
    for (int64_t box = 0; box < boxes.count(); ++box) tasks.emplace_back(t, box);
    elements += boxes.count() * boxes.largest();
  }
  parallel_tasks(tasks.size(), workers_for(elements), [&](int64_t task, int) {
    const size_t t = tasks[task].first;
    const Box box = boxes_of(t)[tasks[task].second];
    const Data values = Data(tensors[t]) + box.from;
    const auto add_to = [&](Data row_major) {
      noise.add(row_major, box.axes.volume(), scales[t], stds[t], offsets[t] + box.first);
    };
    if (box.axes.dense(&Axis::from)) return add_to(values);
    with_accumulator(values.dtype, [&](auto type) {
      const Buffer<decltype(type)> row_major(box.axes.volume());
      copy(row_major.get(), values, box.axes);
      add_to(row_major.get());
      copy(values, row_major.get(), box.axes.reversed_roles());
    });
  });
}

}  // namespace nk
