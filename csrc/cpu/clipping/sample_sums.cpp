// Norms and weighted sums of per-sample gradients that are held in memory.
#include <cmath>

#include "cpu/clipping/memory.h"
#include "cpu/clipping/noise.h"
#include "cpu/clipping/pieces.h"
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
void measure(const Pieces& pieces, SampleRange range, int workers, double* squares) {
  std::fill_n(squares, range.count, 0.0);
  if (pieces.count() == 0) return;
  // A task takes several pieces of a few samples, or a piece of several.
  const int64_t elements = pieces.sample_elements();
  const int64_t height = round_up(ceil_div(kTaskElements, elements), Pieces::kStreams);
  const int64_t width = ceil_div(kTaskElements, height * ceil_div(elements, pieces.count()));
  const int64_t columns = ceil_div(pieces.count(), width);
  std::vector<double> parts(columns * range.count);
  parallel_tasks(ceil_div(range.count, height) * columns, workers, [&](int64_t task, int) {
    const int64_t first = task / columns * height, column = task % columns;
    const SampleRange rows{range.first + first, std::min(height, range.count - first)};
    for (int64_t p = column * width; p < std::min(pieces.count(), (column + 1) * width); ++p)
      pieces.measure(pieces[p], rows, &parts[column * range.count + first]);
  });
  for (int64_t column = 0; column < columns; ++column)
    for (int64_t i = 0; i < range.count; ++i) squares[i] += parts[column * range.count + i];
}

int workers_for_all(const Pieces& pieces) {
  return workers_for((pieces.samples() + 1.0) * pieces.sample_elements());
}

// The root of a sample's `square`, measured again if a float64 sample left that type's range.
double norm(const Pieces& pieces, int64_t sample, double square) {
  const bool overflowed = std::isinf(square);
  if (!pieces.any_float64() || !(overflowed || square < 1e-280)) return std::sqrt(square);
  const double scale = overflowed ? 0x1p-600 : 0x1p600;
  double scaled = 0;
  for (int64_t p = 0; p < pieces.count(); ++p) {
    const Piece& piece = pieces[p];
    const Scratch<double> values(piece.count);
    copy(values.get(), piece.data + sample * piece.sample_stride,
         pieces.box(piece).axes.packed(&Axis::to));
    for (int64_t i = 0; i < piece.count; ++i) scaled += std::pow(values.get()[i] * scale, 2);
  }
  return std::sqrt(scaled) / scale;
}

void clip_weights(const Pieces& pieces, SampleRange range, double max_grad_norm, int workers,
                  double* weights) {
  measure(pieces, range, workers, weights);
  for (int64_t i = 0; i < range.count; ++i) {
    const double length = norm(pieces, range.first + i, weights[i]), ratio = length / max_grad_norm;
    weights[i] = ratio <= 1 ? 1 : std::isnan(ratio) ? ratio : max_grad_norm / length;
  }
}

// Writes the results. `add_terms(piece, sums)` adds up a piece, from zero, in memory order.
template <class AddTerms>
void write_sums(const Pieces& pieces, int64_t terms, const Views& results, double deviation,
                const std::optional<View>& state, AddTerms&& add_terms) {
  Sizes offsets{0};
  for (const View& result : results) {
    offsets.push_back(offsets.back() + count_of(result));
    expect_full_write(result.data, bytes_of(result));
  }
  // Noise is counted in row-major order. A tensor that is stored in another gets it afterwards.
  std::vector<double> owed(results.size());
  for (size_t t = 0; state && t < results.size(); ++t)
    if (!is_empty(results[t]) && !pieces.axes(t).dense(&Axis::to)) owed[t] = deviation;

  const int workers = workers_for((terms + 1.0) * pieces.sample_elements());
  parallel_tasks(pieces.count(), workers, [&](int64_t p, int) {
    const Piece& piece = pieces[p];
    const Box box = pieces.box(piece);
    with_accumulator(piece.data.dtype, [&](auto zero) {
      const Scratch<decltype(zero)> sums(piece.count);
      std::fill_n(sums.get(), piece.count, zero);
      add_terms(piece, sums.get());
      if (state && !owed[piece.tensor])
        Noise(*state).add(sums.get(), piece.count, 1, deviation, offsets[piece.tensor] + box.to);
      copy(Data(results[piece.tensor]) + box.to, sums.get(), box.axes.packed(&Axis::from));
    });
  });
  if (state) add_noise(results, std::vector<double>(results.size(), 1), owed, offsets, *state);
}

void write_weighted(const Views& grads, const double* weights, const Views& results,
                    double deviation = 0, const std::optional<View>& state = {}) {
  const Pieces pieces(grads, kCutsForThreads);
  write_sums(pieces, pieces.samples(), results, deviation, state,
             [&](const Piece& piece, void* sums) {
               pieces.add(piece, {0, pieces.samples()}, weights, sums);
             });
}

// Sets `sums` to the sum of the clipped samples in `range`.
void clip_in_batches(const Pieces& pieces, SampleRange range, double max_grad_norm, char* sums) {
  int64_t batch = std::max<int64_t>(1, kBatchBytes / pieces.sums_bytes());
  if (batch > Pieces::kStreams) batch -= batch % Pieces::kStreams;
  std::vector<double> weights(std::min(batch, range.count));
  std::memset(sums, 0, pieces.sums_bytes());
  for (int64_t done = 0; done < range.count; done += batch) {
    const SampleRange rows{range.first + done, std::min(batch, range.count - done)};
    clip_weights(pieces, rows, max_grad_norm, 1, weights.data());
    for (int64_t p = 0; p < pieces.count(); ++p)
      pieces.add(pieces[p], rows, weights.data(), sums + pieces[p].sums_at);
  }
}

}  // namespace

void sample_squared_norms(const Views& grads, const View& squares) {
  const Pieces pieces(grads);
  measure(pieces, {0, pieces.samples()}, workers_for_all(pieces), squares.as<double>());
}

void per_sample_norms(const Views& grads, const View& norms) {
  const Pieces pieces(grads);
  double* values = norms.as<double>();
  measure(pieces, {0, pieces.samples()}, workers_for_all(pieces), values);
  for (int64_t b = 0; b < pieces.samples(); ++b) values[b] = norm(pieces, b, values[b]);
}

void weighted_sum(const Views& grads, const View& weights, const Views& sums) {
  std::vector<double> values(weights.shape[0]);
  for (size_t b = 0; b < values.size(); ++b) values[b] = element(weights, b);
  write_weighted(grads, values.data(), sums);
}

void clip_accumulate(const Views& grads, double max_grad_norm, double deviation,
                     const std::optional<View>& state, const Views& sums) {
  const Pieces pieces(grads);
  const int64_t samples = pieces.samples(), bytes = pieces.sums_bytes();
  if (bytes == 0) return;
  const int workers = workers_for_all(pieces);
  if (samples < kSamplesPerTeam || bytes > kCachedSampleBytes || !pieces.all_dense()) {
    std::vector<double> weights(samples);
    clip_weights(pieces, {0, samples}, max_grad_norm, workers, weights.data());
    return write_weighted(grads, weights.data(), sums, deviation, state);
  }

  // Each team of samples has a thread and its own sums. Their number follows from the shapes alone.
  const int64_t worthwhile = std::max<int64_t>(2, samples * bytes / kBytesPerTeam);
  const int64_t wanted =
      std::min(worthwhile, std::clamp(samples / kSamplesPerTeam, kFewestTeams, kMostTeams));
  const int64_t team = round_up(ceil_div(samples, wanted), Pieces::kStreams);
  const int64_t teams = ceil_div(samples, team);
  const Scratch<char> team_sums(teams * bytes);
  parallel_tasks(teams, workers, [&](int64_t t, int) {
    clip_in_batches(pieces, {t * team, std::min(team, samples - t * team)}, max_grad_norm,
                    team_sums.get() + t * bytes);
  });
  write_sums(pieces, teams, sums, deviation, state, [&](const Piece& piece, auto* total) {
    for (int64_t t = 0; t < teams; ++t) {
      const auto* part =
          reinterpret_cast<decltype(total)>(team_sums.get() + t * bytes + piece.sums_at);
      for (int64_t i = 0; i < piece.count; ++i) total[i] += part[i];
    }
  });
}

}  // namespace nk
