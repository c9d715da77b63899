// What int8 operands and a short accumulator add to the scores.
#include "reference/softmax/bounds/eight_bits.hpp"

#include "reference/softmax/tiling/dot_products.hpp"

namespace attncheck::softmax {

// The step is that of the whole sequence, so that any way to group its tokens is covered.
void describe_int8(InputMatrix& factor, const Array& whole, int64_t b, int64_t tokens, Range heads,
                   bool centred, const Format& work) {
  if (tokens == 0) return;
  const int64_t width = whole.shape[3];
  const auto row = [&](int64_t t, int64_t h) {
    return Eigen::ArrayXd::Map(&whole[{b, t, h}], width);
  };
  Eigen::ArrayXd mean = Eigen::ArrayXd::Zero(width);
  for (int64_t t = 0; centred && t < tokens; ++t) mean += row(t, heads.begin) / double(tokens);
  double largest = 0;
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t h = heads.begin; h < heads.end; ++h) {
      largest = std::max(largest, row(t, h).abs().max((row(t, h) - mean).abs()).maxCoeff());
    }
  }
  factor.int8_variance = int8_element_variance(largest, centred, work);
  factor.overflows |= largest > work.max;
  for (int64_t i = 0; centred && i < factor.value.rows(); ++i) {
    factor.norm2[i] =
        std::max(factor.norm2[i], (factor.value.row(i) - mean.transpose()).square().sum());
  }
}

// As with a cast, a quantised row is the same all along its line.
void add_int8_scores(Dots& s, const InputMatrix& a, const InputMatrix& b, double scale) {
  const auto d = double(a.value.columns());
  const auto variance = [&](int64_t i, auto column_norm2) {
    return square(scale) *
           int8_dot_variance(a.int8_variance, s.line_norm2[i], b.int8_variance, column_norm2, d);
  };
  s.spell_out().update([&](int64_t i, int64_t j, Packed dot) {
    return cast_operands(dot, variance(i, s.column_norm2[0][j]), 1, d);
  });
  const double largest = s.column_norm2.row(0).maxCoeff();
  for (int64_t i = 0; i < std::ssize(s.shared); ++i) s.shared[i] += variance(i, largest);
}

// In whatever order the steps are taken, a running sum is at most the sum of their sizes. A product
// is at most the root of Σ (a b)².
void add_short_sums(Dots& s, const InputMatrix& a, Range lines, const InputMatrix& b,
                    const Columns& columns, double scale) {
  const int64_t d = a.value.columns();
  Grid squares(lines.size(), d);
  each_pack(squares,
            [&](int64_t i, int64_t c) { squares[i][c] = square(a.value[lines.begin + i][c]); });
  const Grid energy = times_transposed(squares, {0, lines.size()}, b.value, columns, b.channels(),
                                       square(scale), {.kind = Form::squared_size});
  Grid sums = Grid::zeros(lines.size(), columns.size());
  for (int64_t c = 0; c < d; c += kShortStepTerms) {
    const Grid step = times_transposed(a.value, lines, b.value, columns,
                                       {c, std::min(c + kShortStepTerms, d)}, scale);
    each_pack(sums, [&](int64_t i, int64_t j) { sums[i][j] += abs(step[i][j]); });
  }
  s.spell_out().update([&](int64_t i, int64_t j, Packed dot) {
    return short_dot_product(dot, max(sums[i][j], sqrt(energy[i][j])), double(d));
  });
}

}  // namespace attncheck::softmax
