// "The softmax" of docs/error-model.md: the weights P, their denominator and the LSE.
#pragma once

#include "reference/softmax/bounds/uncertain.hpp"

namespace attncheck::softmax {

// Below this reach of an exponent's error, exp is treated as linear, times `bend`.
inline constexpr double kLinearLimit = 0.125;
// ex2.approx and __logf err by up to 2^-21, vector libm more.
inline constexpr double kExpError = 0x1p-20;
inline constexpr double kLogError = 0x1p-20;
inline constexpr double kPolynomialExpError = 0x1p-13;
// Weights are kept above e^-230: far below what fp32 can hold, and their squares stay normal.
inline constexpr double kLowestLog = -230;
inline constexpr double kHighestLog = 100;  // past fp32's range

template <class T>
ATTNCHECK_HOST_DEVICE T bounded_exp(T x) {
  return exp(min(max(x, kLowestLog), kHighestLog));
}

// What the forward pass finds out about one query.
template <class T>
struct QueryState {
  Uncertain<T> lse;
  Uncertain<T> delta;  // Δ = Σ dO · O
  T top{};             // the largest score
  T log_sum{};         // log Σ exp(score − top)
  T bend{};            // the most that second-order terms can multiply the error of a weight by
  T underflow{};       // see underflow_factor; 0 without a fixed shift
  T wide{};            // 1 where the scores' errors are too large to be treated as linear
  T terms{};           // of the denominator
  Uncertain<T> sink;   // the weight that no key gets

  // The relative error that the LSE gives to all the weights, as far as it is linear.
  [[nodiscard]] ATTNCHECK_HOST_DEVICE T common_error() const {
    return wide != 0 ? 0 : lse.systematic;
  }
};

// The error that reaches the exponent: the score's own, that of subtracting the maximum or the LSE
// in base 2, and that of exp.
struct ExponentError {
  ATTNCHECK_HOST_DEVICE explicit ExponentError(const Numerics& numerics)
      : of_exp(numerics.polynomial_exp ? square(kPolynomialExpError) / 3 : 0),
        of_difference(numerics.half_sums ? variance_of(numerics.work) : 0) {}

  template <class T>
  ATTNCHECK_HOST_DEVICE Uncertain<T> operator()(const Uncertain<T>& score, T top) const {
    return {
        .variance = score.variance + of_exp + of_difference * square(score.value - top),
        .systematic = score.systematic + 2 * kEpsilon * (abs(score.value) + abs(top)) + kExpError};
  }

  double of_exp;
  double of_difference;
};

// A score that no error brings back, as under a bias of -3e38, leaves the others linear.
template <class T>
ATTNCHECK_HOST_DEVICE T counted_reach(T score, T top, const Uncertain<T>& exponent_error) {
  const T far = reach(exponent_error);
  return score + 2 * far - top >= kLowestLog ? far : 0;
}

// `farthest` is the largest counted reach of the row.
ATTNCHECK_HOST_DEVICE inline double bend_of(double farthest) { return exp(2 * farthest); }

// δO = Σ P δS (V − O), and (V − O)² ≤ 2 V² + 2 O².
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> linear_weight(T weight, const Uncertain<T>& exponent_error,
                                                 double bend) {
  const Uncertain<T> error = where(weight > 0, exponent_error);
  return {weight, 2 * square(bend * weight) * error.variance, bend * weight * error.systematic};
}

// Past the linear limit: the most that a weight moves when its own exponent can move by `far`,
// and the LSE by `shift`.
template <class T>
ATTNCHECK_HOST_DEVICE T wide_weight_error(T log_weight, T far, double shift) {
  const T weight = bounded_exp(log_weight);
  return max(min(bounded_exp(log_weight + far + shift), 1) - weight,
             weight - bounded_exp(log_weight - far - shift));
}

// The largest weight loses no more than the others gain.
ATTNCHECK_HOST_DEVICE inline double top_weight_error(double own, double of_others) {
  return min(own, of_others + kExpError);
}

// The absolute error of a result that underflows in this format.
ATTNCHECK_HOST_DEVICE inline double underflow_step(const Format& format) {
  return max(format.u() * format.min_normal, kFlush);
}

// Without a running maximum, exp(score − shift) underflows before this factor makes it a weight.
ATTNCHECK_HOST_DEVICE inline double underflow_factor(double shift, double lse) {
  return exp(min(shift - lse, 2 * kHighestLog));
}

// `step` is an underflow step times the underflow factor.
template <class T, class B>
ATTNCHECK_HOST_DEVICE Uncertain<T> fixed_shift(Uncertain<T> p, B step) {
  p.systematic += min(p.value, step);
  return p;
}

// The errors of a row's weights, summed. Each variance is multiplied by its ties.
template <class T>
struct WeightErrors {
  T variance{};  // before their rounding
  T sigma{};     // the same, where the scores share an error. That cancels in P, but not in the LSE
  T rounded_variance{};
  T rounded_systematic{};

  ATTNCHECK_HOST_DEVICE void add(T unrounded_variance, const Uncertain<T>& rounded, T ties,
                                 bool shared) {
    variance += unrounded_variance * ties;
    if (shared) sigma += sqrt(unrounded_variance);
    rounded_variance += rounded.variance * ties;
    rounded_systematic += rounded.systematic;
  }
};

// The relative error of the denominator, which O takes too.
ATTNCHECK_HOST_DEVICE inline Scalar denominator_error(const QueryState<double>& query,
                                                      const WeightErrors<double>& weights,
                                                      const Numerics& numerics) {
  const double n = query.terms;
  const double r = variance_of(numerics.work);
  Scalar error{.variance = weights.variance + query.sink.variance,
               .systematic = query.common_error() + (n + 2) * kEpsilon};
  if (numerics.rounded_sum) {
    error.variance = weights.rounded_variance + query.sink.variance + r * square(query.sink.value);
    error.systematic +=
        query.wide != 0 ? numerics.work.u()
                        : weights.rounded_systematic + query.sink.systematic - query.lse.systematic;
  }
  if (numerics.half_sums) error.variance += r * n * max(n / 64, 1);
  return error;
}

ATTNCHECK_HOST_DEVICE inline Scalar lse_of(const QueryState<double>& query,
                                           const Scalar& denominator) {
  const double of_scores = query.wide != 0 ? query.lse.systematic : 0;
  return {.value = query.lse.value,
          .variance = denominator.variance,
          .systematic = of_scores + denominator.systematic + kLogError +
                        4 * kEpsilon * (abs(query.top) + query.log_sum)};
}

// A 16-bit denominator can stall far below the true one. This is the part of its relative error
// that is not linear in the LSE's.
ATTNCHECK_HOST_DEVICE inline double stalled_denominator(const QueryState<double>& query) {
  const double far = reach(query.lse);
  return max(std::expm1(min(far, std::log(query.terms + 1))) - far, 0);
}

struct Normalised {
  Scalar lse;    // as it is stored
  Scalar error;  // relative, of O
};

// Completes the LSE in the state of a query that sees some key.
ATTNCHECK_HOST_DEVICE inline Normalised normalise(QueryState<double>& query,
                                                  const WeightErrors<double>& weights,
                                                  const Numerics& numerics) {
  Normalised result{.error = denominator_error(query, weights, numerics)};
  result.lse = query.lse = lse_of(query, result.error);
  result.lse.variance += square(weights.sigma);
  if (query.wide == 0 && reach(query.lse) > kLinearLimit) {
    query.wide = 1;
    result.error.systematic += stalled_denominator(query);
  }
  return result;
}

// Whether Σ P V can overflow before it is divided by the denominator.
ATTNCHECK_HOST_DEVICE inline bool unnormalised_overflows(const QueryState<double>& query,
                                                         double largest_value,
                                                         const Numerics& numerics) {
  constexpr double kLazyRescale =
      256;  // a kernel may let its weights grow to this before rescaling
  const double most = largest_value * exp(query.log_sum);
  return most * kLazyRescale > kFp32Max ||
         ((numerics.half_sums || numerics.block_sums) && most > numerics.work.max);
}

}  // namespace attncheck::softmax
