// Chooses each line's format and scale, and undoes the scale.
#include "reference/softmax/tiling/rough_product.hpp"

namespace attncheck::softmax {
namespace {

// In fp32 a factor's sizes lie from kLeastSize to 1, and a line's weights add up to about kTotal.
constexpr double kLeastSize = 0x1p-40;
constexpr double kTotal = 0x1p120;
// Times the square of the least size in fp32, it is still normal.
constexpr double kLeastWeight = 0x1p-45;

// Whether it can be scaled to 1, and what it multiplies be scaled back.
bool is_moderate(double x) { return x > 0x1p-300 && x < 0x1p300; }

// The least size that is not 0.
double least_of(const Pack* x, int64_t packs) {
  Pack least = splat<Pack>(kInfinity);
  for (int64_t j = 0; j < packs; ++j) least = x[j] != 0 ? min(least, abs(x[j])) : least;
  return min_of(least);
}

}  // namespace

void fill_rough_forms(InputMatrix& factor) {
  if (!is_moderate(factor.largest) || factor.smallest < 2 * kLeastSize * factor.largest) {
    factor.rough = {};
    return;
  }
  const double scale = factor.rough_scale = 0.5 / binade(factor.largest);
  const int64_t packs = factor.value.packs();
  for (const Form::Kind kind : {Form::value, Form::size, Form::squared_size}) {
    const Form form{.kind = kind, .floor = scale * factor.floor};
    FloatGrid& rough = factor.rough[kind];
    for (int64_t i = 0; i < rough.rows(); ++i) {
      rough[i][rough.packs() - 1] = FloatPack{};
      for (int64_t c = 0; c < packs; ++c) store(rough[i], c, form(scale * factor.value[i][c]));
    }
  }
}

RoughProduct::RoughProduct(int64_t lines, const InputMatrix& b, const Columns& columns,
                           Form::Kind kind)
    : b_(b), columns_(columns), kind_(kind), scales_(lines) {
  if (b.rough[kind]) narrow_ = FloatGrid(lines, columns.size());
}

void RoughProduct::set_line(int64_t i, const Pack* weights, double total) {
  const int64_t packs = packs_for(columns_.size());
  const double scale = total == 0 ? 1 : is_moderate(total) ? kTotal / binade(total) : 0;
  // Unless the factor has zeros, the line's other weights outweigh what is lost in every sum.
  if (narrow_ && scale > 0 && (!b_.has_zeros || scale * least_of(weights, packs) >= kLeastWeight)) {
    scales_[i] = scale;
    FloatPack* line = narrow_[i];
    for (int64_t j = 0; j < packs; ++j) {
      const Pack x = scale * weights[j];
      store(line, j, abs(x) < kLeastWeight ? 0 : x);
    }
    return;
  }
  if (narrow_) narrow_.row(i).setZero();
  if (!wide_) wide_ = Grid::zeros(std::ssize(scales_), columns_.size());
  std::copy_n(weights, packs, wide_[i]);
}

Grid RoughProduct::result() const {
  Grid sums = wide_ ? times(wide_, b_.value, columns_, b_.channels(), b_.form(kind_))
                    : Grid(std::ssize(scales_), b_.value.columns());
  if (std::ranges::max(scales_) == 0) return sums;
  const FloatGrid rough = times(narrow_, b_.rough[kind_], columns_);
  // A sum of sizes is raised by the most that fp32 can have taken from it.
  const double raised = 1 + kEpsilon * double(roundings_in_product(columns_) + 4);
  const double b_scale = kind_ == Form::squared_size ? square(b_.rough_scale) : b_.rough_scale;
  for (int64_t i = 0; i < sums.rows(); ++i) {
    if (scales_[i] == 0) continue;
    sums[i][sums.packs() - 1] = Pack{};
    sums.row(i) = raised / scales_[i] / b_scale * rough.row(i).cast<double>();
  }
  return sums;
}

}  // namespace attncheck::softmax
