#include "cpu/neighbours/encoder.h"

#include "cpu/clipping/gemm.h"
#include "cpu/neighbours/rows.h"

namespace nk::neighbours {

Basis::Basis(const View& view) : width(view.shape[0]), size(view.shape[1]), columns(width, size) {
  columns.clear(width);
  for (int64_t i = 0; i < width; ++i)
    std::copy_n(view.as<float>() + i * size, size, columns.row(i));
}

Encoder::Encoder(const Quantiser& quantiser, Metric metric, const Basis* basis, int64_t width,
                 int64_t most)
    : quantiser_(quantiser),
      metric_(metric),
      basis_(basis),
      width_(width),
      most_(most),
      room_(round_up(width, 2 * kWidth)),
      head_room_(basis ? round_up(basis->size, 2 * kWidth) : 0),
      wide_(room_),
      coordinates_(most * room_),
      projections_(most * head_room_),
      offsets_(basis ? most + width : 0) {
  std::fill_n(+coordinates_, most * room_, 0.f);
  std::fill_n(+projections_, most * head_room_, 0.f);
  for (int64_t i = 0; basis && i < most + width; ++i) offsets_[i] = i < most ? i * room_ : i - most;
}

void Encoder::read(const Points& points, int64_t first, int64_t count, double length) {
  for (int64_t i = 0; i < count; ++i)
    rows_[i] = read_one(points, first + i, length, coordinates_ + i * room_);
  if (!basis_) return;
  const Indexed<float> left{coordinates_, offsets_, offsets_ + most_};
  multiply({count, basis_->size, width_, false}, left, basis_->columns, +projections_, head_room_);
  const double margin = 3 * basis_->error();
  for (int64_t i = 0; i < count; ++i) {
    Floats squares{};
    for (int64_t j = 0; j < head_room_; j += kWidth)
      squares += load(projection(i) + j) * load(projection(i) + j);
    const double left_over = rows_[i].square * (1 + margin) - sum_lanes(squares);
    rows_[i].remainder = static_cast<float>(std::sqrt(std::max(left_over, 0.0))) + kLeastLength;
  }
}

Encoder::Row Encoder::read_one(const Points& points, int64_t index, double length, float* target) {
  const Unit unit = length || quantiser_.unit ? unit_of(points, index) : Unit{1, 1};
  const double scale = unit.inverse * (length ? length : quantiser_.scale);
  const double* origin = quantiser_.origin;
  widen(points, index, 0, width_, wide_);
  Wide squares{}, along{};
  for (int64_t i = 0; i < width_; i += kWidth) {
    const Wide v = load_wide(wide_ + i), o = load_wide(origin + i);
    const Wide x{v.low * unit.power * scale - o.low, v.high * unit.power * scale - o.high};
    squares.low += x.low * x.low, squares.high += x.high * x.high;
    along.low += x.low * o.low, along.high += x.high * o.high;
    store(target + i, to_floats(x));
  }
  const double square = sum_lanes(squares.low + squares.high);
  const double along_origin = sum_lanes(along.low + along.high);
  if (square < 0x1p80 && std::abs(along_origin) < 0x1p120 && !std::isnan(scale))
    return {Row::kPlain,
            square,
            along_origin,
            static_cast<float>(std::sqrt(square) * 1.0001) + kLeastLength,
            0,
            unit.power * scale};
  std::fill_n(target, room_, 0.f);
  return {
      is_usable(points, index, metric_) ? Row::kWild : Row::kUnusable, 0, 0, kLeastLength, 0, 1};
}

}  // namespace nk::neighbours
