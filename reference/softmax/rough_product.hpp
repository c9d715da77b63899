// A product that only a bound needs, and for which fp32 is therefore precise enough.
#pragma once

#include "reference/softmax/factor.hpp"

namespace attncheck::softmax {

// weights · form(b[columns]). A line is scaled into fp32's range where no term that matters can
// underflow there, and otherwise stays in fp64.
class RoughProduct {
 public:
  RoughProduct(int64_t lines, const Factor& b, const Columns& columns, Form::Kind kind);

  // Sets the next line to the packs weight(j).
  template <class Weight>
  void add_line(Weight weight) {
    const int64_t packs = packs_;
    Pack largest{};
    Pack smallest = splat(kInfinity);
    for (int64_t j = 0; j < packs; ++j) {
      const Pack size = abs(weight(j));
      largest = max(largest, size);
      smallest = min(smallest, size > 0 ? size : kInfinity);
    }
    const auto [row, scale] = place(max_of(largest), -max_of(-smallest));
    if (scale == 0) {
      for (int64_t j = 0; j < packs; ++j) wide_[row][j] = weight(j);
      return;
    }
    float* to = narrow_.row(row);
    for (int64_t j = 0; j < packs; ++j) {
      const Pack scaled = scale * weight(j);
      store(to, j, abs(scaled) < kLeastWeight ? 0 : scaled);
    }
  }

  // Once every line is set, for each block in turn.
  void add(const Block& block);
  [[nodiscard]] Grid result() const;

 private:
  // In fp32 the factor's sizes lie from kLeastSize to 1, and the weights up to twice kMostWeight.
  static constexpr double kLeastSize = 0x1p-40;
  static constexpr double kLeastWeight = 0x1p-45;  // times kLeastSize², it is still normal
  static constexpr double kMostWeight = 0x1p90;

  struct Place {
    int64_t row;
    double scale;  // 0: in fp64
  };
  Place place(double largest, double smallest);

  const Factor& b_;
  int64_t packs_;
  Form form_;
  double b_scale_ = 0;  // 0: its range is too wide for fp32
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
