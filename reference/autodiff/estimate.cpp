// Applies the rules of error_terms.hpp to whole matrices.
#include "reference/autodiff/estimate.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>

namespace attncheck::autodiff {
namespace {

using Operation = Scalar (*)(Scalar, Scalar);

// `count` elements from the start of a row. An operand with a step of 0 repeats its first.
template <int64_t StepA, int64_t StepB, Operation Apply>
void combine_run(const Estimate& a, const Estimate& b, Estimate& out, int64_t row, int64_t count) {
  const int64_t first_a = a.value.rows() == 1 ? 0 : row * a.value.cols();
  const int64_t first_b = b.value.rows() == 1 ? 0 : row * b.value.cols();
  const int64_t first = row * out.value.cols();
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    out.set(first + i, Apply(a.at(first_a + i * StepA), b.at(first_b + i * StepB)));
  }
}

template <Operation Apply>
Estimate combine(const Estimate& a, const Estimate& b) {
  const int64_t rows = a.value.rows() == 1 ? b.value.rows() : a.value.rows();
  const int64_t columns = a.value.cols() == 1 ? b.value.cols() : a.value.cols();
  Estimate out = unset(rows, columns);
  out.correlated_tokens = std::max(a.correlated_tokens, b.correlated_tokens);
  out.correlated_channels = std::max(a.correlated_channels, b.correlated_channels);
  const auto is_plain = [&](const Matrix& x) {
    return x.size() == 1 || x.size() == rows * columns;
  };
  const bool one_run = is_plain(a.value) && is_plain(b.value);
  const auto repeats = [&](const Matrix& x) { return (one_run ? x.size() : x.cols()) == 1; };
  const auto run = repeats(a.value)   ? combine_run<0, 1, Apply>
                   : repeats(b.value) ? combine_run<1, 0, Apply>
                                      : combine_run<1, 1, Apply>;
  for_blocks(rows, columns, [&](Range block) {
    if (one_run) return run(a, b, out, block.begin, block.size() * columns);
    for (int64_t row = block.begin; row < block.end; ++row) run(a, b, out, row, columns);
  });
  return out;
}

// Errors along one factor's mean add up over the channels only as far as the other has a mean too.
template <Operation Apply>
Estimate combine_factors(const Estimate& a, const Estimate& b) {
  Estimate out = combine<Apply>(a, b);
  if (a.value.cols() == b.value.cols()) {
    out.correlated_channels =
        1 + std::sqrt((a.correlated_channels - 1) * (b.correlated_channels - 1));
  }
  return out;
}

Estimate channel_sums(const Estimate& x) {
  const double count = x.value.cols();
  const double correlated = std::min(x.correlated_channels, count);
  Estimate out = unset(x.value.rows(), 1);
  out.correlated_tokens = x.correlated_tokens;
  for_rows(x.value.rows(), x.value.cols(), [&](int64_t t) {
    const double total = out.value(t) = x.value.row(t).sum();
    const double squares = x.value.row(t).square().sum();
    out.variance(t) = summed_variance(x.variance.row(t).sum(), correlated, total, squares) +
                      additions_variance(count, total, squares);
  });
  return out;
}

Estimate token_sums(const Estimate& x) {
  const double count = x.value.rows();
  const double correlated = std::min(x.correlated_tokens, count);
  Estimate out{.value = x.value.colwise().sum(), .variance = x.variance.colwise().sum()};
  const Vector squares = x.value.square().colwise().sum();
  // Repeated tokens round a running sum alike, which then errs in proportion to their number.
  const double additions = count + square(count / 2);
  for (int64_t i = 0; i < squares.size(); ++i) {
    out.variance(i) = summed_variance(out.variance(i), correlated, out.value(i), squares[i]) +
                      additions_variance(additions, out.value(i), squares[i]);
  }
  return out;
}

}  // namespace

Estimate filled(int64_t rows, int64_t columns, double value) {
  return {.value = Matrix::Constant(rows, columns, value), .variance = Matrix::Zero(rows, columns)};
}

Estimate unset(int64_t rows, int64_t columns) {
  return {.value = Matrix(rows, columns), .variance = Matrix(rows, columns)};
}

Estimate unset_like(const Estimate& x) {
  Estimate out = unset(x.value.rows(), x.value.cols());
  out.correlated_tokens = x.correlated_tokens;
  out.correlated_channels = x.correlated_channels;
  return out;
}

Estimate product(const Estimate& a, const Estimate& b) { return combine_factors<multiply>(a, b); }

Estimate product_with_value(const Estimate& a, const Estimate& b) {
  return combine_factors<multiply_by_value>(a, b);
}

Estimate scaled(const Estimate& x, double factor) {
  return combine<multiply_by_value>(filled(1, 1, factor), x);
}

Estimate sum(const Estimate& a, const Estimate& b) { return combine<add>(a, b); }

Estimate reshaped(Estimate x, int64_t rows, int64_t columns) {
  if (columns == 1 && x.value.cols() != 1) x = channel_sums(x);
  if (rows == 1 && x.value.rows() != 1) x = token_sums(x);
  if (x.value.rows() == rows && x.value.cols() == columns) return x;
  return sum(filled(x.value.rows() == rows ? 1 : rows, columns, 0), x);
}

Vector squared_norms(const Matrix& x) {
  Vector norms(x.rows());
  for_rows(x.rows(), x.cols(), [&](int64_t t) { norms[t] = x.row(t).square().sum(); });
  return norms;
}

double largest_norm(const Matrix& x) {
  return x.rows() > 0 ? std::sqrt(squared_norms(x).maxCoeff()) : 0;
}

bool can_exceed(const Estimate& x, double size) {
  std::atomic<bool> can = false;
  for_blocks(x.value.rows(), x.value.cols(), [&](Range block) {
    int64_t exceeding = 0;
    for (int64_t i = block.begin * x.value.cols(); i < block.end * x.value.cols(); ++i) {
      exceeding += can_exceed(x.at(i), size) ? 1 : 0;
    }
    if (exceeding > 0) can = true;
  });
  return can;
}

}  // namespace attncheck::autodiff
