// The softmax and its derivative, element by element, with their errors.
#include "reference/softmax/weights.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace attncheck {
namespace {

constexpr double kU = kFp32.u();
constexpr double kExpError = 0x1p-20;  // ex2.approx and __logf err by up to 2^-21, vector libm more
constexpr double kPolynomialExpError = 0x1p-13;
// Weights are kept above e^-230: far below what fp32 can hold, and their squares stay normal.
constexpr double kLowestLog = -230;
constexpr double kHighestLog = 100;  // past fp32's range

// The error that reaches the exponent: the score's own, that of subtracting the maximum or the LSE
// in base 2, and that of exp.
Scalar exponent_error(const Scalar& score, double top, const Numerics& numerics) {
  const double own = numerics.polynomial_exp ? square(kPolynomialExpError) / 3 : 0;
  const double difference =
      numerics.half_sums ? variance_of(numerics.work) * square(score.value - top) : 0;
  return {.variance = score.variance + own + difference,
          .bias = score.bias + 2 * kU * (std::abs(score.value) + std::abs(top)) + kExpError};
}

double bounded_exp(double x) { return std::exp(std::clamp(x, kLowestLog, kHighestLog)); }

// Large errors: bound each weight by the most that its own score and the LSE can move. The largest
// weight loses no more than the others gain. Returns how far the LSE can move.
double widen(const Vector& logs, const Vector& reaches, Vector& bias) {
  const double highest = (logs + reaches).maxCoeff();
  const double shift = highest + std::log((logs + reaches - highest).max(kLowestLog).exp().sum());
  for (int64_t j = 0; j < logs.size(); ++j) {
    const double weight = bounded_exp(logs[j]);
    bias[j] = std::max(std::min(1.0, bounded_exp(logs[j] + reaches[j] + shift)) - weight,
                       weight - bounded_exp(logs[j] - reaches[j] - shift));
  }
  int64_t top = 0;
  logs.maxCoeff(&top);
  const double own = std::exchange(bias[top], 0);
  bias[top] = std::min(own, bias.sum() + kExpError);
  return shift;
}

}  // namespace

QueryState softmax_line(const Lines& s, int64_t i, const Scalar& sink, const Numerics& numerics,
                        Lines& p) {
  const int64_t length = s.value.cols();
  std::vector<int64_t> columns;  // `length` stands for the sink
  columns.reserve(length + 1);
  const auto score = [&](int64_t column) { return column < length ? element(s, i, column) : sink; };
  for (int64_t column = 0; column <= length; ++column) {
    if (score(column).value > -INFINITY) columns.push_back(column);
  }
  const int64_t n = std::ssize(columns);
  QueryState query{.terms = double(n)};
  if (n == 0) return query;
  const Vector scores =
      Vector::NullaryExpr(n, [&](Eigen::Index j) { return score(columns[j]).value; });
  query.top = scores.maxCoeff();
  Vector weights = (scores - query.top).max(kLowestLog).exp();
  const double sum = weights.sum();
  weights /= sum;
  query.log_sum = std::log(sum);
  query.lse.value = query.top + query.log_sum;

  Vector reaches(n);
  Vector variance(n);
  Vector bias(n);
  for (int64_t j = 0; j < n; ++j) {
    const Scalar error = exponent_error(score(columns[j]), query.top, numerics);
    // A score that no error brings back, as under a bias of -3e38, leaves the others linear.
    reaches[j] = scores[j] + 2 * reach(error) - query.top < kLowestLog ? 0 : reach(error);
    variance[j] = square(weights[j]) * error.variance;
    bias[j] = weights[j] * error.bias;
  }
  query.wide = !(reaches.maxCoeff() < kLinearLimit);
  if (query.wide) {
    query.lse.bias = widen(scores - query.top - query.log_sum, reaches, bias);
    variance.setZero();
  } else {
    // δO = Σ P δS (V − O), and (V − O)² ≤ 2 V² + 2 O².
    query.bend = std::exp(2 * reaches.maxCoeff());
    variance *= 2 * square(query.bend);
    bias *= query.bend;
    query.lse.bias = bias.sum();
  }
  for (int64_t j = 0; j < n; ++j) {
    const Scalar weight{.value = weights[j], .variance = variance[j], .bias = bias[j]};
    if (columns[j] < length) {
      assign(p, i, columns[j], weight);
    } else {
      query.sink = weight;
    }
  }
  return query;
}

Scalar recomputed_weight(const Scalar& score, const QueryState& query, const Numerics& numerics) {
  const double log_weight = score.value - query.top - query.log_sum;
  const double weight = bounded_exp(log_weight);
  const Scalar error = exponent_error(score, query.lse.value, numerics);
  if (query.wide) {
    return {.value = weight,
            .bias = bounded_exp(log_weight + reach(error) + reach(query.lse)) - weight};
  }
  // The LSE's error differs from query to query; the caller adds its common part to the sum.
  const double bent = query.bend * weight;
  return {.value = weight,
          .variance = square(bent) * (error.variance + query.lse.variance + square(query.lse.bias)),
          .bias = bent * error.bias};
}

Scalar score_gradient(const Scalar& p, const Scalar& dp, const QueryState& query, double scale,
                      bool along_query) {
  const double difference = dp.value - query.delta.value;
  const double noise = dp.variance + (along_query ? 0 : query.delta.variance);
  // The products of two errors count too, since dP − Δ itself may be 0.
  const double second_order = kReach * std::sqrt(dp.variance + query.delta.variance);
  const double drift = dp.bias + query.delta.bias + 2 * kU * std::abs(difference);
  const double reach_of_difference = std::abs(difference) + drift + second_order;
  return {.value = scale * p.value * difference,
          .variance =
              square(scale) * (p.variance * square(reach_of_difference) + square(p.value) * noise),
          .bias = std::abs(scale) * (p.bias * reach_of_difference + p.value * drift)};
}

}  // namespace attncheck
