// Norms and weighted sums of per-sample gradients that are held in memory.
#include <cmath>

#include "cpu/buffer.h"
#include "cpu/clipping/chunks.h"
#include "cpu/clipping/noise.h"
#include "cpu/clipping/work.h"

namespace nk {
namespace {

constexpr int64_t kTaskElements = 1 << 17;
constexpr int64_t kCutsForThreads = 4;

// Samples up to this size are added in batches, while they are still in the core's cache from being
// measured. Larger ones are read twice: keeping them in the shared cache measured no faster.
constexpr int64_t kCachedSampleBytes = 512 << 10, kBatchBytes = 384 << 10;
constexpr int64_t kFewestTeams = 4, kMostTeams = 32, kSamplesPerTeam = 32, kBytesPerTeam = 2 << 20;

// squares[i] is that of the range's sample i.
void measure(const Chunks& chunks, SampleRange range, int workers, double* squares) {
  std::fill_n(squares, range.count, 0.0);
  if (chunks.count() == 0) return;
  // A task takes several chunks of a few samples, or a chunk of several.
  const int64_t elements = chunks.sample_elements();
  const int64_t height = round_up(ceil_div(kTaskElements, elements), Chunks::kStreams);
  const int64_t width = ceil_div(kTaskElements, height * ceil_div(elements, chunks.count()));
  const int64_t columns = ceil_div(chunks.count(), width);
  std::vector<double> parts(columns * range.count);
  parallel_tasks(ceil_div(range.count, height) * columns, workers, [&](int64_t task, int) {
    const int64_t first = task / columns * height, column = task % columns;
    const SampleRange rows{range.first + first, std::min(height, range.count - first)};
    for (int64_t p = column * width; p < std::min(chunks.count(), (column + 1) * width); ++p)
      chunks.measure(chunks[p], rows, &parts[column * range.count + first]);
  });
  for (int64_t column = 0; column < columns; ++column)
    for (int64_t i = 0; i < range.count; ++i) squares[i] += parts[column * range.count + i];
}

int workers_for_all(const Chunks& chunks) {
  return workers_for((chunks.samples() + 1.0) * chunks.sample_elements());
}

// The root of a sample's `square`, measured again if a float64 sample left that type's range.
double norm(const Chunks& chunks, int64_t sample, double square) {
  const bool overflowed = std::isinf(square);
  if (!chunks.any_float64() || !(overflowed || square < 1e-280)) return std::sqrt(square);
  const double scale = overflowed ? 0x1p-600 : 0x1p600;
  double scaled = 0;
  for (int64_t p = 0; p < chunks.count(); ++p) {
    const Chunk& chunk = chunks[p];
    const Buffer<double> values(chunk.count);
    copy(values.get(), chunk.data + sample * chunk.sample_stride,
         chunks.box(chunk).axes.packed(&Axis::to));
    for (int64_t i = 0; i < chunk.count; ++i) scaled += std::pow(values.get()[i] * scale, 2);
  }
  return std::sqrt(scaled) / scale;
}

void clip_weights(const Chunks& chunks, SampleRange range, double max_grad_norm, int workers,
                  double* weights) {
  measure(chunks, range, workers, weights);
  for (int64_t i = 0; i < range.count; ++i) {
    const double length = norm(chunks, range.first + i, weights[i]), ratio = length / max_grad_norm;
    weights[i] = ratio <= 1 ? 1 : std::isnan(ratio) ? ratio : max_grad_norm / length;
  }
}

// Writes the results. `add_terms(chunk, sums)` adds up a chunk, from zero, in memory order.
template <class AddTerms>
void write_sums(const Chunks& chunks, int64_t terms, const Views& results, double deviation,
                const std::optional<View>& state, AddTerms&& add_terms) {
  Sizes offsets{0};
  for (const View& result : results) {
    offsets.push_back(offsets.back() + count_of(result));
    expect_full_write(result.data, bytes_of(result));
  }
  // Noise is counted in row-major order. A tensor that is stored in another gets it afterwards.
  std::vector<double> owed(results.size());
  for (size_t t = 0; state && t < results.size(); ++t)
    if (!is_empty(results[t]) && !chunks.axes(t).dense(&Axis::to)) owed[t] = deviation;

  const int workers = workers_for((terms + 1.0) * chunks.sample_elements());
  parallel_tasks(chunks.count(), workers, [&](int64_t p, int) {
    const Chunk& chunk = chunks[p];
    const Box box = chunks.box(chunk);
    with_accumulator(chunk.data.dtype, [&](auto zero) {
      const Buffer<decltype(zero)> sums(chunk.count);
      std::fill_n(sums.get(), chunk.count, zero);
      add_terms(chunk, sums.get());
      if (state && !owed[chunk.tensor])
        Noise(*state).add(sums.get(), chunk.count, 1, deviation, offsets[chunk.tensor] + box.to);
      copy(Data(results[chunk.tensor]) + box.to, sums.get(), box.axes.packed(&Axis::from));
    });
  });
  if (state) add_noise(results, std::vector<double>(results.size(), 1), owed, offsets, *state);
}

void write_weighted(const Views& grads, const double* weights, const Views& results,
                    double deviation = 0, const std::optional<View>& state = {}) {
  const Chunks chunks(grads, kCutsForThreads);
  write_sums(chunks, chunks.samples(), results, deviation, state,
             [&](const Chunk& chunk, void* sums) {
               chunks.add(chunk, {0, chunks.samples()}, weights, sums);
             });
}

// Sets `sums` to the sum of the clipped samples in `range`.
void clip_in_batches(const Chunks& chunks, SampleRange range, double max_grad_norm, char* sums) {
  int64_t batch = std::max<int64_t>(1, kBatchBytes / chunks.sums_bytes());
  if (batch > Chunks::kStreams) batch -= batch % Chunks::kStreams;
  std::vector<double> weights(std::min(batch, range.count));
  std::memset(sums, 0, chunks.sums_bytes());
  for (int64_t done = 0; done < range.count; done += batch) {
    const SampleRange rows{range.first + done, std::min(batch, range.count - done)};
    clip_weights(chunks, rows, max_grad_norm, 1, weights.data());
    for (int64_t p = 0; p < chunks.count(); ++p)
      chunks.add(chunks[p], rows, weights.data(), sums + chunks[p].sums_at);
  }
}

}  // namespace

void sample_squared_norms(const Views& grads, const View& squares) {
  const Chunks chunks(grads);
  measure(chunks, {0, chunks.samples()}, workers_for_all(chunks), squares.as<double>());
}

void per_sample_norms(const Views& grads, const View& norms) {
  const Chunks chunks(grads);
  double* values = norms.as<double>();
  measure(chunks, {0, chunks.samples()}, workers_for_all(chunks), values);
  for (int64_t b = 0; b < chunks.samples(); ++b) values[b] = norm(chunks, b, values[b]);
}

void weighted_sum(const Views& grads, const View& weights, const Views& sums) {
  std::vector<double> values(weights.shape[0]);
  for (size_t b = 0; b < values.size(); ++b) values[b] = element(weights, b);
  write_weighted(grads, values.data(), sums);
}

void clip_accumulate(const Views& grads, double max_grad_norm, double deviation,
                     const std::optional<View>& state, const Views& sums) {
  const Chunks chunks(grads);
  const int64_t samples = chunks.samples(), bytes = chunks.sums_bytes();
  if (bytes == 0) return;
  const int workers = workers_for_all(chunks);
  if (samples < kSamplesPerTeam || bytes > kCachedSampleBytes || !chunks.all_dense()) {
    std::vector<double> weights(samples);
    clip_weights(chunks, {0, samples}, max_grad_norm, workers, weights.data());
    return write_weighted(grads, weights.data(), sums, deviation, state);
  }

  // Each team of samples has a thread and its own sums. Their number follows from the shapes alone.
  const int64_t worthwhile = std::max<int64_t>(2, samples * bytes / kBytesPerTeam);
  const int64_t wanted =
      std::min(worthwhile, std::clamp(samples / kSamplesPerTeam, kFewestTeams, kMostTeams));
  const int64_t team = round_up(ceil_div(samples, wanted), Chunks::kStreams);
  const int64_t teams = ceil_div(samples, team);
  const Buffer<char> team_sums(teams * bytes);
  parallel_tasks(teams, workers, [&](int64_t t, int) {
    clip_in_batches(chunks, {t * team, std::min(team, samples - t * team)}, max_grad_norm,
                    team_sums.get() + t * bytes);
  });
  write_sums(chunks, teams, sums, deviation, state, [&](const Chunk& chunk, auto* total) {
    for (int64_t t = 0; t < teams; ++t) {
      const auto* part =
          reinterpret_cast<decltype(total)>(team_sums.get() + t * bytes + chunk.sums_at);
      for (int64_t i = 0; i < chunk.count; ++i) total[i] += part[i];
    }
  });
}

}  // namespace nk
