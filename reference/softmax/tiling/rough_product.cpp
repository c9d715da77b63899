// Chooses each line's format and scale, and undoes the scale.
#include "reference/softmax/tiling/rough_product.hpp"

namespace attncheck::softmax {
namespace {

// In fp32 a factor's sizes lie from kLeastSize to 1, and a line's weights add up to about kTotal.
constexpr double kLeastSize = 0x1p-40;
constexpr double kTotal = 0x1p120;

double binade_of(double x) { return binade(splat(x))[0]; }

// Whether it can be scaled to 1, and what it multiplies be scaled back.
bool is_moderate(double x) { return x > 0x1p-300 && x < 0x1p300; }

}  // namespace

void fill_rough_forms(InputMatrix& factor) {
  if (!is_moderate(factor.largest) || factor.smallest < 2 * kLeastSize * factor.largest) {
    factor.rough = {};
    return;
  }
  factor.rough_scale = 0.5 / binade_of(factor.largest);
  const int64_t packs = factor.value.packs();
  for (const Form::Kind kind : {Form::value, Form::size, Form::squared_size}) {
    const Form form{.kind = kind, .floor = factor.floor, .scale = factor.rough_scale};
    FloatGrid& rough = factor.rough[kind];
    for (int64_t i = 0; i < rough.rows(); ++i) {
      const Pack* from = factor.value[i];
      float* to = rough.row(i);
      rough[i][rough.packs() - 1] = FloatPack{};
      for (int64_t c = 0; c < packs; ++c) store(to, c, form(from[c]));
    }
  }
}

RoughProduct::RoughProduct(int64_t lines, const InputMatrix& b, const Columns& columns,
                           Form::Kind kind)
    : b_(b),
      lines_(lines),
      length_(columns.size()),
      packs_(packs_for(columns.size())),
      form_(b.form(kind)),
      narrow_sums_(FloatGrid::zeros(lines, b.value.columns())) {
  places_.reserve(lines);
  if (b.rough[kind]) narrow_ = FloatGrid(lines, length_);
}

RoughProduct::Destination RoughProduct::next_line() const {
  return {reinterpret_cast<const char*>(narrow_.row(narrow_lines_)), narrow_ ? kPackBytes / 2 : 0};
}

double RoughProduct::scale_for(double total) const {
  if (!b_.rough[form_.kind]) return 0;
  return total == 0 ? 1 : is_moderate(total) ? kTotal / binade_of(total) : 0;
}

Pack* RoughProduct::add_wide_line() {
  if (!wide_) {
    wide_ = Grid(lines_, length_);
    wide_sums_ = Grid::zeros(lines_, b_.value.columns());
  }
  places_.push_back({wide_lines_, 0});
  return wide_[wide_lines_++];
}

void RoughProduct::add(const Block& block) {
  ++blocks_;
  add_product(narrow_sums_, narrow_, narrow_lines_, b_.rough[form_.kind], block);
  add_product(wide_sums_, wide_, wide_lines_, b_.value, block, b_.channels(), form_);
}

Grid RoughProduct::result() const {
  Grid sums(lines_, b_.value.columns());
  // A sum of sizes is raised by the most that fp32 can have taken from it.
  const double raised = 1 + kU * double(std::min(length_, kBlockRows) + blocks_ + 4);
  const double b_scale = form_.kind == Form::squared_size ? square(b_.rough_scale) : b_.rough_scale;
  const int64_t width = sums.packs() * kLanes;
  for (int64_t i = 0; i < sums.rows(); ++i) {
    const auto [row, scale] = places_[i];
    if (scale == 0) {
      std::copy_n(wide_sums_.row(row), width, sums.row(i));
    } else {
      std::transform(narrow_sums_.row(row), narrow_sums_.row(row) + width, sums.row(i),
                     [back = raised / scale / b_scale](float sum) { return back * sum; });
    }
  }
  return sums;
}

}  // namespace attncheck::softmax
