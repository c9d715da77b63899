// How far a score moves when Q is quantised as ggml's q8_1. docs/ggml.md derives it.
#include "fixtures/quantised.hpp"
#include "reference/softmax/tiling/dot_products.hpp"

namespace attncheck::softmax {
namespace {

// Q in blocks of 32 multiples of max |q| / 127: a QuantisedElement for each element.
struct QuantisedQuery {
  Grid error;
  Grid tie;
  Grid step_error;
  Grid sum_error;  // of each block's sum in fp16
  bool overflows = false;
};

QuantisedQuery quantise_query(const Grid& q, Range lines, double scale) {
  const auto zeros = [&] { return Grid::zeros(lines.size(), q.columns()); };
  QuantisedQuery result{zeros(), zeros(), zeros(),
                        Grid::zeros(lines.size(), q.columns() / kBlockValues)};
  for (int64_t i = 0; i < lines.size(); ++i) {
    const auto row = q.row(lines.begin + i);
    for (int64_t first = 0; first < q.columns(); first += kBlockValues) {
      const auto block = row.segment(first, kBlockValues);
      const double step = block.abs().maxCoeff() / 127;
      if (step == 0) continue;
      for (int64_t c = first; c < first + kBlockValues; ++c) {
        const QuantisedElement element = q8_query(row[c], step, scale);
        result.error.row(i)[c] = element.error;
        result.tie.row(i)[c] = element.tie;
        result.step_error.row(i)[c] = element.step_error;
      }
      result.sum_error.row(i)[first / kBlockValues] = kFp16.u() * std::abs(block.sum());
      result.overflows |= step * either_scale(scale) > kFp16.max;
    }
  }
  return result;
}

// shift += |a · form(b[columns])ᵀ|
void add_size(Grid& shift, const Grid& a, const Grid& b, const Columns& columns, Range channels,
              Form form = {}) {
  const Grid part = times_transposed(a, {0, a.rows()}, b, columns, channels, 1, form);
  each_pack(shift, [&](int64_t i, int64_t j) { shift[i][j] += abs(part[i][j]); });
}

// The most that quantising Q moves q·k.
Grid quantisation_shift(const QuantisedQuery& q, const Grid& k, const Columns& columns) {
  Grid shift = Grid::zeros(q.error.rows(), columns.size());
  add_size(shift, q.error, k, columns, {0, k.columns()});
  add_size(shift, q.tie, k, columns, {0, k.columns()}, {.kind = Form::size});
  for (int64_t c = 0; c < k.columns(); c += kBlockValues) {
    add_size(shift, q.step_error, k, columns, {c, c + kBlockValues});
  }
  return shift;
}

// q4_0 stores k − m, where m is a block's value of the largest size. A kernel may multiply that by
// the quantised Q, and add m Σ q from the original one.
Grid offset_shift(const QuantisedQuery& q, const Grid& k, const Columns& columns) {
  Grid stored(columns.size(), k.columns());
  Grid offsets = Grid::zeros(columns.size(), k.columns() / kBlockValues);
  for (int64_t j = 0; j < columns.size(); ++j) {
    for (int64_t first = 0; first < k.columns(); first += kBlockValues) {
      const auto block = k.row(columns.rows[j]).segment(first, kBlockValues);
      const double offset =
          block.maxCoeff() > -block.minCoeff() ? block.maxCoeff() : block.minCoeff();
      offsets.row(j)[first / kBlockValues] = offset;
      stored.row(j).segment(first, kBlockValues) = block - offset;
    }
  }
  const Columns all({{0, columns.size()}});
  Grid shift = quantisation_shift(q, stored, all);
  add_size(shift, q.sum_error, offsets, all, {0, offsets.columns()}, {.kind = Form::size});
  return shift;
}

}  // namespace

void add_q8_query(Dots& s, const Grid& q, Range lines, const Grid& k, const Columns& columns,
                  double scale, DType key) {
  const QuantisedQuery quantised = quantise_query(q, lines, scale);
  const Grid shift = quantisation_shift(quantised, k, columns);
  const Grid offset = key == DType::q4_0 ? offset_shift(quantised, k, columns) : Grid();
  s.spell_out().update([&](int64_t i, int64_t j, Packed score) {
    score.systematic += std::abs(scale) * (offset ? max(shift[i][j], offset[i][j]) : shift[i][j]);
    return score;
  });
  s.overflows |= quantised.overflows;
}

}  // namespace attncheck::softmax
