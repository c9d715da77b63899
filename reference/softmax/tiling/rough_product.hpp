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

  // Sets the next line to the packs weight(j), whose sizes add up to `total`.
  template <class Weight>
  void add_line(double total, Weight weight) {
    const int64_t packs = packs_;
    const double scale = scale_for(total);
    // Unless the factor has zeros, the line's other weights outweigh what is lost in every sum.
    if (scale > 0 && (!b_.has_zeros || scale * least_of(weight) >= kLeastWeight)) {
      float* row = narrow_.row(narrow_lines_);
      for (int64_t j = 0; j < packs; ++j) {
        const Pack x = scale * weight(j);
        store(row, j, abs(x) < kLeastWeight ? 0 : x);
      }
      return places_.push_back({narrow_lines_++, scale});
    }
    Pack* row = add_wide_line();
    for (int64_t j = 0; j < packs; ++j) row[j] = weight(j);
  }

  // Where the next line is likely to go.
  struct Destination {
    const char* start;
    int64_t pack_bytes;

    void fetch(int64_t j) const { simd::fetch(start + j * pack_bytes); }
  };
  [[nodiscard]] Destination next_line() const;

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

  // The least size that is not 0.
  template <class Weight>
  [[nodiscard]] double least_of(Weight weight) const {
    Pack least = splat(kInfinity);
    for (int64_t j = 0; j < packs_; ++j)
      least = weight(j) != 0 ? min(least, abs(weight(j))) : least;
    return -max_of(-least);
  }

  [[nodiscard]] double scale_for(double total) const;
  Pack* add_wide_line();

  const InputMatrix& b_;
  int64_t lines_;
  int64_t length_;
  int64_t packs_;
  Form form_;
  std::vector<Place> places_;
  int64_t narrow_lines_ = 0;
  int64_t wide_lines_ = 0;
  int64_t blocks_ = 0;
  FloatGrid narrow_;  // the lines in fp32
  FloatGrid narrow_sums_;
  Grid wide_;  // those in fp64
  Grid wide_sums_;
};

}  // namespace attncheck::softmax
