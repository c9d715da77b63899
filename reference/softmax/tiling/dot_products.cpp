// The error of dot products.
#include "reference/softmax/tiling/dot_products.hpp"

namespace attncheck::softmax {
namespace {

// Operands that are cast, and running sums that are rounded, err with Σ (a b)².
void add_operand_errors(Dots& x, const InputMatrix& a, Range lines, const InputMatrix& b,
                        const Columns& columns, double scale, const Numerics& numerics) {
  const double rounding = variance_of(numerics.work);
  // The scale goes into only one of the two.
  const double casts = a.cast_variance + b.cast_variance - (a.rescaled ? rounding : 0);
  if (casts <= 0 && !numerics.half_sums) return;
  const double d = a.value.columns();
  Grid squares(lines.size(), a.value.columns());
  each_pack(squares, [&, squared = a.form(Form::squared_size)](int64_t i, int64_t c) {
    squares[i][c] = squared(a.value[lines.begin + i][c]);
  });
  const Grid energy = times_transposed(squares, {0, lines.size()}, b.value, columns, b.channels(),
                                       square(scale), b.form(Form::squared_size));
  // A cast operand is the same all along its line: one channel's share of its error may follow
  // the sign of what it is multiplied by, and the whole may be common to the line.
  const double one_channel = 3 * casts / d;
  const double half_sums = numerics.half_sums ? rounding * d / 2 : 0;
  x.update([&](int64_t i, int64_t j, Uncertain dot) {
    dot.variance += casts * energy[i][j] + half_sums * (energy[i][j] + square(dot.value));
    dot.bias += sqrt(one_channel * energy[i][j]);
    return dot;
  });
  for (int64_t i = 0; i < lines.size(); ++i) {
    Pack most{};
    for (int64_t j = 0; j < energy.packs(); ++j) most = max(most, energy[i][j]);
    x.shared[i] = casts * max_of(most);
  }
}

// They are rounded before and after the scale.
void add_stored_scores(Dots& x, double scale, const Format& work) {
  const double either_scale = std::max(std::abs(scale), 1.0);
  const double twice = 2 * variance_of(work);
  Pack largest{};
  x.update([&](int64_t, int64_t, Uncertain dot) {
    dot.variance += twice * square(max(abs(dot.value), either_scale * work.min_normal));
    largest = max(largest, abs(dot.value) + reach(dot));
    return dot;
  });
  x.overflows |= max_of(largest) * either_scale / std::abs(scale) > work.max;
}

}  // namespace

DotLine Dots::operator[](int64_t i) const {
  return {.value = lines.value[i],
          .variance = lines.variance ? lines.variance[i] : nullptr,
          .bias = lines.bias[i],
          .norm2 = norm2[0],
          .variance_per_norm2 = variance_per_norm2[i],
          .relative_bias = relative_bias,
          .least_bias = least_bias};
}

Lines& Dots::spell_out() {
  if (lines.variance) return lines;
  Grid variance(lines.value.rows(), lines.value.columns());
  Grid bias(lines.value.rows(), lines.value.columns());
  for (int64_t i = 0; i < variance.rows(); ++i) {
    const DotLine from = (*this)[i];
    const Line to{lines.value[i], variance[i], bias[i]};
    for (int64_t j = 0, packs = variance.packs(); j < packs; ++j) to.set(j, from[j]);
  }
  lines.variance = std::move(variance);
  lines.bias = std::move(bias);
  return lines;
}

Dots dot_products(const InputMatrix& a, Range lines, const InputMatrix& b, const Columns& columns,
                  double scale, const Numerics& numerics) {
  const double d = a.value.columns();
  const double either_scale = std::max(std::abs(scale), 1.0);

  // Each of d additions errs by at most step · ‖a‖‖b‖. Those that truncate all err towards 0, on a
  // running sum that is half the result on average. Two more roundings apply the scale.
  Dots x{.norm2 = gather(b.norm2, columns),
         .copies = gather(b.copies, columns),
         .variance_per_norm2 = {a.norm2.begin() + lines.begin, a.norm2.begin() + lines.end},
         .relative_bias = d * numerics.step / 2 + 2 * kU,
         .least_bias = d * kFlush * either_scale,
         .shared = std::vector<double>(lines.size())};
  const double a_norm2 = std::ranges::max(x.variance_per_norm2);
  for (double& variance : x.variance_per_norm2) variance *= square(numerics.step * scale) * d / 3;
  x.lines.value = times_transposed(a.value, lines, b.value, columns, b.channels(), scale);
  if (columns.size() == 0 || !numerics.bounds) return x;

  const double norms =
      std::sqrt(a_norm2 * *std::max_element(x.norm2.row(0), x.norm2.row(0) + columns.size()));
  x.overflows = a.overflows || b.overflows || 2 * either_scale * norms > kFp32.max ||
                (numerics.half_sums && either_scale * norms > numerics.work.max);
  // A quantised K has no gradients, so the scores of the forward pass are the only dot products.
  if (numerics.q8_query) add_q8_query(x, a.value, lines, b.value, columns, scale, numerics.key);
  // Truncation shrinks each operand by a little under u on average, and errs like rounding around
  // that. The shrinkage is bounded, so z σ covers it with a σ of half its size.
  if (numerics.tf32_operands) {
    x.update([](int64_t, int64_t, Uncertain dot) {
      dot.variance += square(kTf32.u() * dot.value);
      return dot;
    });
  }
  add_operand_errors(x, a, lines, b, columns, scale, numerics);
  if (numerics.scores && scale != 0) add_stored_scores(x, scale, numerics.work);
  // A product that overflowed, times 0, is NaN.
  if (numerics.scores && scale == 0) x.overflows |= norms > numerics.work.max;
  return x;
}

}  // namespace attncheck::softmax
