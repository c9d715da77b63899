// How errors pass through products and sums.
#include "reference/autodiff/estimate.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <utility>

#include "reference/linear/scan/pack.hpp"

namespace attncheck::linear {
namespace {

constexpr int64_t kNeighbours = 4;  // on each side

struct Number {
  double value;
  double variance;
};

// `count` elements from the start of a row. An operand with a step of 0 repeats its first.
template <int64_t StepA, int64_t StepB, class Operation>
void combine_run(const Estimate& a, const Estimate& b, Estimate& out, int64_t row, int64_t count) {
  const auto start = [row](const Matrix& x) { return row_of(x, x.rows() == 1 ? 0 : row); };
  const double* a_value = start(a.value);
  const double* a_variance = start(a.variance);
  const double* b_value = start(b.value);
  const double* b_variance = start(b.variance);
  double* value = row_of(out.value, row);
  double* variance = row_of(out.variance, row);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const Number x{a_value[i * StepA], a_variance[i * StepA]};
    const Number y{b_value[i * StepB], b_variance[i * StepB]};
    value[i] = Operation::value(x, y);
    variance[i] = Operation::variance(x, y) + square(kEpsilon * value[i]) + kFlushVariance;
  }
}

template <class Operation>
Estimate combine(const Estimate& a, const Estimate& b) {
  const int64_t rows = a.value.rows() == 1 ? b.value.rows() : a.value.rows();
  const int64_t columns = a.value.cols() == 1 ? b.value.cols() : a.value.cols();
  Estimate out = unset(rows, columns);
  out.run = std::max(a.run, b.run);
  out.aligned = std::max(a.aligned, b.aligned);
  const auto is_plain = [&](const Matrix& x) {
    return x.size() == 1 || x.size() == rows * columns;
  };
  const bool one_run = is_plain(a.value) && is_plain(b.value);
  const auto repeats = [&](const Matrix& x) { return (one_run ? x.size() : x.cols()) == 1; };
  const auto run = repeats(a.value)   ? combine_run<0, 1, Operation>
                   : repeats(b.value) ? combine_run<1, 0, Operation>
                                      : combine_run<1, 1, Operation>;
  for_blocks(rows, columns, [&](Range block) {
    if (one_run) return run(a, b, out, block.begin, block.size() * columns);
    for (int64_t row = block.begin; row < block.end; ++row) run(a, b, out, row, columns);
  });
  return out;
}

struct Sum {
  static double value(Number x, Number y) { return x.value + y.value; }
  static double variance(Number x, Number y) { return x.variance + y.variance; }
};

struct Product {
  static double value(Number x, Number y) { return x.value * y.value; }
  static double variance(Number x, Number y) {
    return square(x.value) * y.variance + x.variance * (square(y.value) + y.variance);
  }
};

struct ProductWithValue : Product {
  static double variance(Number x, Number y) { return square(x.value) * y.variance; }
};

// Errors along one factor's mean add up over the channels only as far as the other has a mean too.
template <class Operation>
Estimate multiply(const Estimate& a, const Estimate& b) {
  Estimate out = combine<Operation>(a, b);
  if (a.value.cols() == b.value.cols())
    out.aligned = 1 + std::sqrt((a.aligned - 1) * (b.aligned - 1));
  return out;
}

// No running sum is much above the root of the energy plus the total.
double variance_of_sum(double count, double alike, double total, double energy, double variances) {
  return summed_variance(variances, std::min(alike, count), total, energy) +
         square(kEpsilon) * count * (energy + square(total));
}

Estimate channel_sums(const Estimate& x) {
  const int64_t count = x.value.cols();
  Estimate out = unset(x.value.rows(), 1);
  out.run = x.run;
  for_rows(x.value.rows(), count, [&](int64_t row) {
    const double* value = row_of(x.value, row);
    const double* variance = row_of(x.variance, row);
    const auto [total, energy, variances] = sums_along<3>(
        count, [=](auto at) { return std::array{at(value), at(value) * at(value), at(variance)}; });
    out.value(row) = total;
    out.variance(row) = variance_of_sum(count, x.aligned, total, energy, variances);
  });
  return out;
}

Estimate token_sums(const Estimate& x) {
  const int64_t count = x.value.rows();
  const int64_t columns = x.value.cols();
  Estimate out = filled(1, columns, 0);
  Vector energies = Vector::Zero(columns);
  double* total = out.value.data();
  double* variances = out.variance.data();
  double* energy = energies.data();
  for (int64_t row = 0; row < count; ++row) {
    const double* value = row_of(x.value, row);
    const double* variance = row_of(x.variance, row);
#pragma omp simd
    for (int64_t i = 0; i < columns; ++i) {
      total[i] += value[i];
      energy[i] += square(value[i]);
      variances[i] += variance[i];
    }
  }
  // Repeated tokens round a running sum alike, which then errs in proportion to their number.
  const double drift = kEpsilon * double(count) / 2;
  for (int64_t i = 0; i < columns; ++i) {
    variances[i] = variance_of_sum(count, x.run, total[i], energy[i], variances[i]) +
                   square(drift) * (square(total[i]) + energy[i]);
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

Estimate unset(int64_t rows, int64_t columns) {
  return {.value = Matrix(rows, columns), .variance = Matrix(rows, columns)};
}

Estimate unset_like(const Estimate& x) {
  Estimate out = unset(x.value.rows(), x.value.cols());
  out.run = x.run;
  out.aligned = x.aligned;
  return out;
}

Estimate product(const Estimate& a, const Estimate& b) { return multiply<Product>(a, b); }

Estimate product_with_value(const Estimate& a, const Estimate& b) {
  return multiply<ProductWithValue>(a, b);
}

Estimate scaled(const Estimate& x, double factor) {
  return combine<ProductWithValue>(filled(1, 1, factor), x);
}

Estimate sum(const Estimate& a, const Estimate& b) { return combine<Sum>(a, b); }

Estimate reshaped(Estimate x, int64_t rows, int64_t columns) {
  if (columns == 1 && x.value.cols() != 1) x = channel_sums(x);
  if (rows == 1 && x.value.rows() != 1) x = token_sums(x);
  if (x.value.rows() == rows && x.value.cols() == columns) return x;
  return sum(filled(x.value.rows() == rows ? 1 : rows, columns, 0), x);
}

Vector overlap(const Matrix& x, const Matrix& y) {
  constexpr size_t kOthers = 2 * kNeighbours;
  const int64_t tokens = x.rows();
  Vector ratios = Vector::Ones(tokens);
  if (x.cols() == 1 || tokens < 2) return ratios;
  const Vector beyond = Vector::Zero(x.cols());
  for_rows(tokens, x.cols(), [&](int64_t t) {
    const double* own = row_of(x, t);
    std::array<const double*, kOthers> others;
    unrolled<kOthers>([&](int64_t n) {
      const int64_t s = t + n - kNeighbours + int(n >= kNeighbours);
      others[n] = s >= 0 && s < tokens ? row_of(y, s) : beyond.data();
    });
    // Each neighbour's dot product, and then Σ x²y² over all of them.
    const auto sums = sums_along<kOthers + 1>(x.cols(), [&](auto at) {
      std::array<decltype(at(own)), kOthers + 1> terms{};
      unrolled<kOthers>([&](size_t n) {
        terms[n] = at(own) * at(others[n]);
        terms[kOthers] += terms[n] * terms[n];
      });
      return terms;
    });
    double together = 0;
    unrolled<kOthers>([&](size_t n) { together += square(sums[n]); });
    const double apart = sums[kOthers];
    ratios[t] = apart > 0 ? larger(together / apart, 1.0) : 1;
  });
  return ratios;
}

Vector chunk_overlap(const Matrix& x, const Matrix& y, int64_t chunk) {
  const int64_t tokens = x.rows();
  const int64_t span = std::min(chunk, tokens);
  Vector ratios = Vector::Ones(tokens);
  if (x.cols() == 1 || tokens <= kNeighbours + 1) return ratios;
  for_rows((tokens + chunk - 1) / chunk, chunk * x.cols(), [&](int64_t index) {
    const int64_t first = index * chunk;
    const int64_t count = std::min(chunk, tokens - first);
    const int64_t start = first + count - span;
    const auto others = y.middleRows(start, span);
    Matrix scores(count, span);
    scores.matrix().noalias() = x.middleRows(first, count).matrix() * others.matrix().transpose();
    const Matrix energies = others.square().colwise().sum();
    for (int64_t t = first; t < first + count; ++t) {
      scores(t - first, t - start) = 0;
      const double apart = (x.row(t).square() * (energies.row(0) - y.row(t).square())).sum();
      // Where its own y dwarfs the others, the difference is noise. No ratio exceeds the length.
      const double ratio = scores.row(t - first).square().sum() / apart;
      if (apart > 0 && ratio > 1) ratios[t] = std::min(ratio, double(x.cols()));
    }
  });
  return ratios;
}

Vector row_energies(const Matrix& x) {
  Vector energies(x.rows());
  for_rows(x.rows(), x.cols(), [&](int64_t t) {
    const double* row = row_of(x, t);
    energies[t] =
        sums_along<1>(x.cols(), [=](auto at) { return std::array{at(row) * at(row)}; })[0];
  });
  return energies;
}

double largest_norm(const Vector& energies) {
  return energies.size() > 0 ? std::sqrt(energies.maxCoeff()) : 0;
}

void add_rounding(Estimate& x, const Format& format) {
  const double* value = x.value.data();
  double* variance = x.variance.data();
  const double rounding = variance_of(format);
  const double least = square(format.min_normal);
  for_elements(x.value, [=](int64_t i) {
    variance[i] += rounding * (square(value[i]) + variance[i] + least);
  });
}

// |x| + kReach σ > size, without the root.
bool can_exceed(const Estimate& x, Range rows, double size) {
  const double* value = row_of(x.value, rows.begin);
  const double* variance = row_of(x.variance, rows.begin);
  int64_t exceeding = 0;
  for (int64_t i = 0, count = rows.size() * x.value.cols(); i < count; ++i) {
    const double room = size - std::abs(value[i]);
    exceeding += square(kReach) * variance[i] > room * std::abs(room) ? 1 : 0;
  }
  return exceeding > 0;
}

bool can_exceed(const Estimate& x, double size) {
  std::atomic<bool> can = false;
  for_blocks(x.value.rows(), x.value.cols(), [&](Range block) {
    if (can_exceed(x, block, size)) can = true;
  });
  return can;
}

}  // namespace attncheck::linear
