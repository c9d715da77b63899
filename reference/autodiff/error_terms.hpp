// How the variance of an fp32 kernel's error passes through one operation on single numbers.
// docs/linear-error-model.md derives the rules. `Number` is double, or an Eigen array of doubles.
#pragma once

#include <cmath>
#include <type_traits>

#include "reference/host_device.hpp"
#include "reference/roundoff.hpp"

namespace attncheck::autodiff {

inline constexpr double kEpsilon = kFp32.u();
// A number below the smallest normal one may become 0.
inline constexpr double kFlushVariance = square(kFp32.min_normal);
// Of the hardware's exp2, log2, reciprocal and root, and of a few operations around them.
inline constexpr double kFunctionVariance = square(4 * kEpsilon);

// A value in fp64, and the variance of a kernel's error in it.
template <class Number>
struct Uncertain {
  Number value;
  Number variance;
};
using Scalar = Uncertain<double>;

// By value, unlike std::max, so that loops with it vectorise.
template <class Number>
ATTNCHECK_HOST_DEVICE Number larger(Number a, Number b) {  // NOLINT(*-unnecessary-value-param)
  if constexpr (std::is_floating_point_v<Number>) {
    return a > b ? a : b;
  } else {
    return a.max(b);
  }
}

ATTNCHECK_HOST_DEVICE inline Scalar in_fp32(double value, double variance) {
  return {value, variance + square(kEpsilon * value) + kFlushVariance};
}

ATTNCHECK_HOST_DEVICE inline Scalar add(Scalar x, Scalar y) {
  return in_fp32(x.value + y.value, x.variance + y.variance);
}

ATTNCHECK_HOST_DEVICE inline Scalar multiply(Scalar x, Scalar y) {
  return in_fp32(x.value * y.value,
                 square(x.value) * y.variance + x.variance * (square(y.value) + y.variance));
}

// x's error is left out.
ATTNCHECK_HOST_DEVICE inline Scalar multiply_by_value(Scalar x, Scalar y) {
  return in_fp32(x.value * y.value, square(x.value) * y.variance);
}

// After rounding to a format whose relative variance is `rounding`.
ATTNCHECK_HOST_DEVICE inline double rounded_variance(Scalar x, double rounding, double min_normal) {
  return x.variance + rounding * (square(x.value) + x.variance + square(min_normal));
}

// The variance of a sum whose terms have these `variances` in all, and of which `correlated` may
// share an error. Terms that add up may have errors that do too. `squares` is Σ term².
ATTNCHECK_HOST_DEVICE inline double summed_variance(double variances, double correlated,
                                                    double total, double squares) {
  const double adding_up = square(total) / (3 * squares);
  return variances * (squares > 0 && adding_up > correlated ? adding_up : correlated);
}

// Of the additions themselves. No running sum is much above √squares + |total|.
ATTNCHECK_HOST_DEVICE inline double additions_variance(double count, double total, double squares) {
  return square(kEpsilon) * count * (squares + square(total));
}

// Of y = f(x), whose derivative is `slope`. x is rounded on its way to base 2. `unit` is 1 where
// the error of f is absolute, as that of log(1 + eˣ) and of y (1 − y) is, and 0 otherwise.
ATTNCHECK_HOST_DEVICE inline double function_variance(Scalar x, double y, double slope,
                                                      double unit) {
  return square(slope) * (x.variance + square(kEpsilon * x.value)) +
         kFunctionVariance * (square(y) + unit) + kFlushVariance;
}

// How far a kernel's score may be off as it enters a softmax.
template <class Number>
ATTNCHECK_HOST_DEVICE Number score_reach(const Uncertain<Number>& score) {
  return kReach * sqrt(score.variance + square(2 * kEpsilon) * (score.value * score.value));
}

// The log of the largest value that a kernel may give a softmax weight p. By Jensen's inequality,
// errors δ in the scores raise log pᵢ by at most δᵢ − Σ p δ. `common` is Σ (p · reach)² of the row.
template <class Number>
ATTNCHECK_HOST_DEVICE Number highest_log_weight(const Number& log_p, const Number& reach,
                                                double common) {
  return log_p + sqrt(reach * reach + common);
}

// |x| + kReach σ > size, without the root.
ATTNCHECK_HOST_DEVICE inline bool can_exceed(Scalar x, double size) {
  const double room = size - fabs(x.value);
  return square(kReach) * x.variance > room * fabs(room);
}

}  // namespace attncheck::autodiff
