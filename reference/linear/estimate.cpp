// How errors pass through products and sums.
#include "reference/linear/estimate.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace attncheck::linear {
namespace {

constexpr int64_t kNeighbours = 4;  // on each side

struct Number {
  double value;
  double variance;
};

template <class Operation>
Estimate combine(const Estimate& a, const Estimate& b, Operation operation) {
  const int64_t rows = a.value.rows() == 1 ? b.value.rows() : a.value.rows();
  const int64_t columns = a.value.cols() == 1 ? b.value.cols() : a.value.cols();
  Estimate out{.value = Matrix(rows, columns),
               .variance = Matrix(rows, columns),
               .run = std::max(a.run, b.run),
               .aligned = std::max(a.aligned, b.aligned)};
  const auto at = [](const Estimate& x, int64_t row, int64_t column) {
    row = std::min(row, x.value.rows() - 1);
    column = std::min(column, x.value.cols() - 1);
    return Number{x.value(row, column), x.variance(row, column)};
  };
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const auto [value, variance] = operation(at(a, row, column), at(b, row, column));
      out.value(row, column) = value;
      out.variance(row, column) = variance + square(kEpsilon * value) + kFlushVariance;
    }
  }
  return out;
}

// Sums each row. No running sum is much above the root of the energy plus the total.
Estimate row_sums(const Estimate& x, double alike) {
  const int64_t count = x.value.cols();
  Estimate out = filled(x.value.rows(), 1, 0);
  for (int64_t row = 0; row < x.value.rows(); ++row) {
    const double total = x.value.row(row).sum();
    const double energy = x.value.row(row).square().sum();
    out.value(row, 0) = total;
    out.variance(row, 0) =
        summed_variance(x.variance.row(row).sum(), std::min<double>(alike, count), total, energy) +
        square(kEpsilon) * count * (energy + square(total));
  }
  return out;
}

}  // namespace

Estimate exact(Matrix value) {
  Matrix variance = Matrix::Zero(value.rows(), value.cols());
  return {.value = std::move(value), .variance = std::move(variance)};
}

Estimate filled(int64_t rows, int64_t columns, double value) {
  return exact(Matrix::Constant(rows, columns, value));
}

// Errors along one factor's mean add up over the channels only as far as the other has a mean too.
Estimate product(const Estimate& a, const Estimate& b) {
  Estimate out = combine(a, b, [](Number x, Number y) {
    return Number{x.value * y.value,
                  square(x.value) * y.variance + x.variance * (square(y.value) + y.variance)};
  });
  if (a.value.cols() == b.value.cols())
    out.aligned = 1 + std::sqrt((a.aligned - 1) * (b.aligned - 1));
  return out;
}

Estimate scaled(Estimate x, double factor) {
  x.value *= factor;
  x.variance = square(factor) * x.variance + (kEpsilon * x.value).square() + kFlushVariance;
  return x;
}

Estimate sum(const Estimate& a, const Estimate& b) {
  return combine(
      a, b, [](Number x, Number y) { return Number{x.value + y.value, x.variance + y.variance}; });
}

Estimate reshaped(Estimate x, int64_t rows, int64_t columns) {
  if (columns == 1 && x.value.cols() != 1) {
    const double run = x.run;
    x = row_sums(x, x.aligned);
    x.run = run;
  }
  if (rows == 1 && x.value.rows() != 1) {
    const Estimate sums = row_sums({x.value.transpose(), x.variance.transpose()}, x.run);
    // Repeated tokens round a running sum alike, which then errs in proportion to their number.
    const double drift = kEpsilon * double(x.value.rows()) / 2;
    const Matrix energy = x.value.square().colwise().sum();
    x = {.value = sums.value.transpose(), .variance = sums.variance.transpose()};
    x.variance += square(drift) * (x.value.square() + energy);
  }
  if (x.value.rows() == rows && x.value.cols() == columns) return x;
  return sum(filled(rows, columns, 0), x);
}

Vector overlap(const Matrix& x, const Matrix& y) {
  const int64_t tokens = x.rows();
  Vector ratios = Vector::Ones(tokens);
  for (int64_t t = 0; t < tokens && x.cols() > 1; ++t) {
    double together = 0;
    double apart = 0;
    for (int64_t s = std::max<int64_t>(t - kNeighbours, 0); s < tokens && s <= t + kNeighbours;
         ++s) {
      if (s == t) continue;
      together += square((x.row(t) * y.row(s)).sum());
      apart += (x.row(t) * y.row(s)).square().sum();
    }
    if (together > apart) ratios[t] = together / apart;
  }
  return ratios;
}

double mean_overlap(const Matrix& x, const Matrix& y) {
  return x.rows() > 0 ? overlap(x, y).mean() : 1;
}

void add_rounding(Estimate& x, const Format& format) {
  x.variance += variance_of(format) * (x.value.square() + x.variance + square(format.min_normal));
}

bool can_exceed(const Estimate& x, double size) {
  return (x.value.abs() + kReach * x.variance.sqrt() > size).any();
}

}  // namespace attncheck::linear
