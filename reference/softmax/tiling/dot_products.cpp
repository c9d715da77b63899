// Forms dot products, and gives them the errors that the profile names.
#include "reference/softmax/tiling/dot_products.hpp"

namespace attncheck::softmax {
namespace {

// Operands that are cast, and running sums that are rounded, err with Σ (a b)².
void add_operand_errors(Dots& x, const InputMatrix& a, Range lines, const InputMatrix& b,
                        const Columns& columns, double scale, const Numerics& numerics) {
  const OperandErrors errors(a, b, double(a.value.columns()), numerics);
  if (!errors.any()) return;
  Grid squares(lines.size(), a.value.columns());
  each_pack(squares, [&, squared = a.form(Form::squared_size)](int64_t i, int64_t c) {
    squares[i][c] = squared(a.value[lines.begin + i][c]);
  });
  const Grid energy = times_transposed(squares, {0, lines.size()}, b.value, columns, b.channels(),
                                       square(scale), b.form(Form::squared_size));
  x.spell_out().update(
      [&energy, errors](int64_t i, int64_t j, Packed dot) { return errors(dot, energy[i][j]); });
  // The whole error of a cast may be common to the line.
  for (int64_t i = 0; i < lines.size(); ++i) x.shared[i] = errors.casts * energy.row(i).maxCoeff();
}

}  // namespace

Lines& Dots::spell_out() {
  if (lines.variance) return lines;
  Grid variance(lines.value.rows(), lines.value.columns());
  Grid systematic(lines.value.rows(), lines.value.columns());
  for (int64_t i = 0; i < variance.rows(); ++i) {
    const Line line{lines.value[i], variance[i], systematic[i]};
    line.fill(variance.packs(), true, [from = (*this)[i]](int64_t j) { return from[j]; });
  }
  lines.variance = std::move(variance);
  lines.systematic = std::move(systematic);
  return lines;
}

Dots dot_products(const InputMatrix& a, Range lines, const InputMatrix& b, const Columns& columns,
                  double scale, const Numerics& numerics) {
  Dots x{.error = DotProduct(a.value.columns(), scale, numerics.step),
         .line_norm2 = &a.norm2[lines.begin],
         .column_norm2 = columns.gather([&](int64_t row) { return b.norm2[row]; }),
         .copies = b.copies_in(columns),
         .shared = std::vector<double>(lines.size())};
  x.lines.value = times_transposed(a.value, lines, b.value, columns, b.channels(), scale);
  if (columns.size() == 0 || !numerics.bounds) return x;

  const Format work = numerics.work;
  const double norms = std::sqrt(*std::max_element(x.line_norm2, x.line_norm2 + lines.size()) *
                                 x.column_norm2.row(0).maxCoeff());
  // A quantised K has no gradients, so the scores of the forward pass are the only dot products.
  if (numerics.q8_query) add_q8_query(x, a.value, lines, b.value, columns, scale, numerics.key);
  if (numerics.tf32_operands) {
    x.spell_out().update([](int64_t, int64_t, Packed dot) { return tf32_operands(dot); });
  }
  add_operand_errors(x, a, lines, b, columns, scale, numerics);
  if (a.int8_variance + b.int8_variance > 0) add_int8_scores(x, a, b, scale);
  if (numerics.fp8_tile_sums) add_short_sums(x, a, lines, b, columns, scale);
  double largest = 0;
  if (numerics.scores && scale != 0) {
    x.spell_out().update(
        [=](int64_t, int64_t, Packed dot) { return stored_scores(dot, scale, work); });
    largest =
        largest_in(x.lines.value, [&](int64_t i, int64_t j) { return size_of(x.lines[i][j]); });
  }
  x.overflows |= a.overflows || b.overflows || dots_overflow(norms, largest, scale, numerics);
  return x;
}

}  // namespace attncheck::softmax
