// Norms and weighted sums of per-sample gradients that are held in memory.
#include <cmath>

#include "cpu/clipping/memory.h"
#include "cpu/clipping/noise.h"
#include "cpu/clipping/pieces.h"
#include "cpu/clipping/work.h"

namespace nk {
namespace {

constexpr int64_t kTaskElements = 1 << 17;

// A sample is added while it is still cached from measuring it: in one core's cache up to the first
// size, where each thread takes its own samples, and in the shared cache up to the second.
constexpr int64_t kPrivateSampleBytes = 512 << 10, kSharedSampleBytes = 6 << 20;
constexpr int64_t kSamplesPerTeam = 16, kMostTeams = 32, kTeamSumsBytes = 4 << 20;
constexpr int64_t kPrivateBatchBytes = 64 << 10;

void measure(const Pieces& pieces, double* squares) {
  const int64_t samples = pieces.samples();
  std::fill_n(squares, samples, 0.0);
  if (pieces.count() == 0) return;
  // A task takes several pieces of a few samples, or a piece of several.
  const int64_t piece_elements = ceil_div(pieces.sample_elements(), pieces.count());
  const int64_t height =
      round_up(ceil_div(kTaskElements, pieces.sample_elements()), Pieces::kStreams);
  const int64_t width = ceil_div(kTaskElements, height * piece_elements);
  const int64_t columns = ceil_div(pieces.count(), width);
  std::vector<double> parts(columns * samples);
  const int workers = workers_for(1.0 * samples * pieces.sample_elements());
  parallel_tasks(ceil_div(samples, height) * columns, workers, [&](int64_t task, int) {
    const int64_t first = task / columns * height, column = task % columns;
    const Measurement rows{first, std::min(height, samples - first),
                           &parts[column * samples + first]};
    for (int64_t p = column * width; p < std::min(pieces.count(), (column + 1) * width); ++p)
      pieces.sweep(pieces[p], {}, rows);
  });
  for (int64_t column = 0; column < columns; ++column)
    for (int64_t b = 0; b < samples; ++b) squares[b] += parts[column * samples + b];
}

// The root of a sample's `square`. If a float64 sample left that type's range, it is measured
// again.
double norm(const Pieces& pieces, int64_t sample, double square) {
  const bool overflowed = std::isinf(square);
  if (!overflowed && !(square < 1e-280)) return std::sqrt(square);
  const double scale = overflowed ? 0x1p-600 : 0x1p600;
  double scaled = 0;
  for (int64_t p = 0; p < pieces.count(); ++p) {
    const Piece& piece = pieces[p];
    if (!overflowed && !piece.data.holds<double>()) continue;  // all zeros
    const Scratch<double> values(piece.count);
    copy(values.get(), piece.data + sample * piece.sample_stride,
         pieces.box(piece).axes.packed(&Axis::to));
    for (int64_t i = 0; i < piece.count; ++i) scaled += std::pow(values.get()[i] * scale, 2);
  }
  return std::sqrt(scaled) / scale;
}

double clip_weight(double norm, double max_grad_norm) {
  const double ratio = norm / max_grad_norm;
  return ratio <= 1 ? 1 : std::isnan(ratio) ? ratio : max_grad_norm / norm;
}

// Writes the results. `add_terms(piece, sums)` adds up a piece, from zero, in memory order.
template <class AddTerms>
void write_sums(const Pieces& pieces, int64_t terms, const Views& results, double std,
                const std::optional<View>& state, AddTerms&& add_terms) {
  Sizes offsets{0};
  for (const View& result : results) {
    const int64_t count = is_empty(result) ? 0 : axes_of(result).volume();
    offsets.push_back(offsets.back() + count);
    expect_full_write(result.data, count * Data(result).width());
  }
  // Noise is counted in row-major order. A tensor that is stored in another gets it afterwards.
  std::vector<double> owed(results.size());
  for (size_t t = 0; state && t < results.size(); ++t)
    if (!is_empty(results[t]) && !pieces.axes(t).dense(&Axis::to)) owed[t] = std;

  const int workers = workers_for((terms + 1.0) * pieces.sample_elements());
  parallel_tasks(pieces.count(), workers, [&](int64_t p, int) {
    const Piece& piece = pieces[p];
    const Box box = pieces.box(piece);
    with_accumulator(piece.data.dtype, [&](auto zero) {
      const Scratch<decltype(zero)> sums(piece.count);
      std::fill_n(sums.get(), piece.count, zero);
      add_terms(piece, sums.get());
      if (state && !owed[piece.tensor])
        Noise(*state).add(sums.get(), piece.count, 1, std, offsets[piece.tensor] + box.to);
      copy(Data(results[piece.tensor]) + box.to, sums.get(), box.axes.packed(&Axis::from));
    });
  });
  if (state) add_noise(results, std::vector<double>(results.size(), 1), owed, offsets, *state);
}

void write_weighted(const Pieces& pieces, const double* weights, const Views& results,
                    double std = 0, const std::optional<View>& state = {}) {
  write_sums(pieces, pieces.samples(), results, std, state, [&](const Piece& piece, void* sums) {
    pieces.sweep(piece, {0, pieces.samples(), weights, sums}, {});
  });
}

// Adds the clipped samples [first, last) to `sums`, each batch while the next is being measured.
void clip_in_batches(const Pieces& pieces, int64_t first, int64_t last, int64_t batch,
                     double max_grad_norm, bool threaded, char* sums) {
  const int workers = threaded ? thread_count() : 1;
  const int64_t lanes = threaded ? pieces.count() : 1;
  std::vector<double> weights(batch), squares(lanes * batch);
  for (int64_t next = first, ready = 0; next < last || ready > 0;) {
    const int64_t count = std::min(batch, last - next);
    std::fill(squares.begin(), squares.end(), 0.0);
    parallel_tasks(pieces.count(), workers, [&](int64_t p, int) {
      const Piece& piece = pieces[p];
      if (next == first) std::memset(sums + piece.sums_at, 0, piece.sums_bytes());
      pieces.sweep(piece, {next - ready, ready, weights.data(), sums + piece.sums_at},
                   {next, count, &squares[p % lanes * batch]});
    });
    for (int64_t s = 0; s < count; ++s) {
      double square = 0;
      for (int64_t lane = 0; lane < lanes; ++lane) square += squares[lane * batch + s];
      weights[s] = clip_weight(norm(pieces, next + s, square), max_grad_norm);
    }
    next += count, ready = count;
  }
}

}  // namespace

void sample_squares(const Views& grads, const View& squares) {
  measure(Pieces(grads), squares.as<double>());
}

void per_sample_norms(const Views& grads, const View& norms) {
  const Pieces pieces(grads);
  double* values = norms.as<double>();
  measure(pieces, values);
  for (int64_t b = 0; b < pieces.samples(); ++b) values[b] = norm(pieces, b, values[b]);
}

void weighted_sum(const Views& grads, const View& weights, const Views& sums) {
  std::vector<double> values(weights.shape[0]);
  for (size_t b = 0; b < values.size(); ++b) values[b] = element(weights, b);
  write_weighted(Pieces(grads), values.data(), sums);
}

void clip_accumulate(const Views& grads, double max_grad_norm, double std,
                     const std::optional<View>& state, const Views& sums) {
  const Pieces pieces(grads);
  const int64_t samples = pieces.samples(), bytes = pieces.sums_bytes();
  if (bytes == 0) return;
  if (bytes > kSharedSampleBytes || samples < 2 * Pieces::kStreams || !pieces.all_dense()) {
    std::vector<double> weights(samples);
    measure(pieces, weights.data());
    for (int64_t b = 0; b < samples; ++b)
      weights[b] = clip_weight(norm(pieces, b, weights[b]), max_grad_norm);
    return write_weighted(pieces, weights.data(), sums, std, state);
  }

  // Each team of samples has its own sums. Their number follows from the shapes alone.
  const bool shared = bytes > kPrivateSampleBytes;
  const int64_t most_teams = shared ? 1 : std::min(kMostTeams, kTeamSumsBytes / bytes);
  const int64_t team =
      std::max(kSamplesPerTeam, round_up(ceil_div(samples, most_teams), Pieces::kStreams));
  const int64_t teams = ceil_div(samples, team);
  const int64_t batch =
      bytes * Pieces::kStreams > kSharedSampleBytes
          ? 1
          : std::min(team, round_up(ceil_div(kPrivateBatchBytes, bytes), Pieces::kStreams));
  const Scratch<char> team_sums(teams * bytes);
  const int workers = workers_for(1.0 * samples * pieces.sample_elements());
  parallel_tasks(teams, workers, [&](int64_t t, int) {
    clip_in_batches(pieces, t * team, std::min(samples, (t + 1) * team), batch, max_grad_norm,
                    shared, team_sums.get() + t * bytes);
  });
  write_sums(pieces, teams, sums, std, state, [&](const Piece& piece, auto* total) {
    for (int64_t t = 0; t < teams; ++t) {
      const auto* part =
          reinterpret_cast<decltype(total)>(team_sums.get() + t * bytes + piece.sums_at);
      for (int64_t i = 0; i < piece.count; ++i) total[i] += part[i];
    }
  });
}

}  // namespace nk
