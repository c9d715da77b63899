// Chooses each line's format and scale, and undoes the scale.
#include "reference/softmax/rough_product.hpp"

namespace attncheck::softmax {
namespace {

double binade_of(double x) { return binade(splat(x))[0]; }

// Whether it can be scaled to 1, and what it multiplies be scaled back.
bool is_moderate(double x) { return x > 0x1p-300 && x < 0x1p300; }

}  // namespace

RoughProduct::RoughProduct(int64_t lines, const Factor& b, const Columns& columns, Form::Kind kind)
    : b_(b),
      packs_(packs_for(columns.size())),
      form_(b.form(kind)),
      narrow_(lines, columns.size()),
      narrow_sums_(FloatGrid::zeros(lines, b.value.columns())) {
  places_.reserve(lines);
  // The gradient of a unit vector takes these sums apart again, and needs all their digits.
  if (b.groups() == 0 && is_moderate(b.largest) && b.smallest >= 2 * kLeastSize * b.largest) {
    b_scale_ = 0.5 / binade_of(b.largest);
  }
}

RoughProduct::Place RoughProduct::place(double largest, double smallest) {
  const double scale = largest == 0           ? 1
                       : is_moderate(largest) ? kMostWeight / binade_of(largest)
                                              : 0;
  // Unless the factor has zeros, the largest weight gives every sum 2^10 or more, beside which
  // weights below kLeastWeight are nothing.
  if (b_scale_ > 0 && scale > 0 && (!b_.has_zeros || scale * smallest >= kLeastWeight)) {
    return places_.emplace_back(Place{narrow_lines_++, scale});
  }
  if (!wide_) {
    wide_ = Grid(narrow_.rows(), narrow_.columns());
    wide_sums_ = Grid::zeros(narrow_.rows(), b_.value.columns());
  }
  return places_.emplace_back(Place{wide_lines_++, 0});
}

void RoughProduct::add(const Block& block) {
  ++blocks_;
  const Form scaled{.kind = form_.kind, .floor = form_.floor, .scale = b_scale_};
  add_product(narrow_sums_, narrow_, narrow_lines_, b_.value, block, b_.channels(), scaled);
  add_product(wide_sums_, wide_, wide_lines_, b_.value, block, b_.channels(), form_);
}

Grid RoughProduct::result() const {
  Grid sums(narrow_.rows(), b_.value.columns());
  // A sum of sizes is raised by the most that fp32 can have taken from it.
  const double raised = 1 + kU * double(std::min(narrow_.columns(), kBlockRows) + blocks_ + 4);
  const double b_scale = form_.kind == Form::squared_size ? square(b_scale_) : b_scale_;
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
