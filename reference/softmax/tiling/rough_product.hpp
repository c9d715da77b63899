// A product that only a bound needs, and for which fp32 is therefore precise enough.
#pragma once

#include "reference/softmax/tiling/input_matrix.hpp"

namespace attncheck::softmax {

// Fills the rough forms that a factor has room for, or drops them if its range is too wide.
void fill_rough_forms(InputMatrix& factor);

// weights · form(b[columns]). A line is scaled into fp32's range where no term that matters can
// underflow there, and otherwise stays in fp64.
class RoughProduct {
 public:
  RoughProduct(int64_t lines, const InputMatrix& b, const Columns& columns, Form::Kind kind);

  // Sets line i to `weights`, whose sizes add up to `total`.
  void set_line(int64_t i, const Pack* weights, double total);
  [[nodiscard]] Grid result() const;

 private:
  const InputMatrix& b_;
  const Columns& columns_;
  Form::Kind kind_;
  std::vector<double> scales_;  // of each line; 0: in fp64
  // A line is in one of the two, and 0 in the other.
  FloatGrid narrow_;
  Grid wide_;
};

}  // namespace attncheck::softmax
