// A product that only a bound needs, and for which fp32 is therefore precise enough.
#pragma once

#include "reference/softmax/factor.hpp"

namespace attncheck::softmax {

// Fills the forms in fp32 that a factor has room for, or drops them if its range is too wide.
void fill_rough_forms(Factor& factor);

// weights · form(b[columns]). A line is scaled into fp32's range where no term that matters can
// underflow there, and otherwise stays in fp64.
class RoughProduct {
 public:
  RoughProduct(int64_t lines, const Factor& b, const Columns& columns, Form::Kind kind);

  // Sets the next line to the packs weight(j), whose sizes add up to `total`.
  template <class Weight>
  void add_line(double total, Weight weight) {
    const int64_t packs = packs_;
    const double scale = scale_for(total);
    if (scale > 0) {
      float* row = narrow_.row(narrow_lines_);
      Pack lost{};
      for (int64_t j = 0; j < packs; ++j) {
        const Pack x = weight(j);
        const auto tiny = abs(scale * x) < kLeastWeight;
        store(row, j, tiny ? 0 : scale * x);
        lost = from_bits(bits_of(lost) | bits_of(tiny ? x : 0));
      }
      // Unless the factor has zeros, the line's other weights outweigh what is lost in every sum.
      if (!b_.has_zeros || all_zero(lost)) return places_.push_back({narrow_lines_++, scale});
    }
    Pack* row = add_wide_line();
    for (int64_t j = 0; j < packs; ++j) row[j] = weight(j);
  }

  // Where the next line is likely to go.
  [[nodiscard]] const float* next_line() const { return narrow_.row(narrow_lines_); }

  // Once every line is set, for each block in turn.
  void add(const Block& block);
  [[nodiscard]] Grid result() const;

 private:
  // Times the square of the least size in fp32, it is still normal.
  static constexpr double kLeastWeight = 0x1p-45;

  struct Place {
    int64_t row;
    double scale;  // 0: in fp64
  };

  [[nodiscard]] double scale_for(double total) const;
  Pack* add_wide_line();

  const Factor& b_;
  int64_t packs_;
  Form form_;
  std::vector<Place> places_;
  int64_t narrow_lines_ = 0;
  int64_t wide_lines_ = 0;
  int64_t blocks_ = 0;
  FloatGrid narrow_;
  FloatGrid narrow_sums_;
  Grid wide_;
  Grid wide_sums_;
};

}  // namespace attncheck::softmax
