// "The backward pass" of docs/error-model.md: P once more, Δ, and dS = P (dP − Δ).
#pragma once

#include "reference/softmax/bounds/weights.hpp"

namespace attncheck::softmax {

// P = exp(S − LSE). The LSE's error differs from query to query; its common part is added to the
// sum that P enters. Without `some_wide`, no lane of the query is wide.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> recomputed_weight(const Uncertain<T>& score,
                                                     const QueryState<T>& query,
                                                     const ExponentError& exponent_error,
                                                     bool some_wide) {
  const T log_weight = score.value - query.top - query.log_sum;
  const T weight = bounded_exp(log_weight);
  const Uncertain<T> error = exponent_error(score, query.top + query.log_sum);
  const T of_lse = query.lse.variance + square(query.lse.systematic);
  const T bent = query.bend * weight;
  Uncertain<T> p{weight, square(bent) * (error.variance + of_lse), bent * error.systematic};
  if (some_wide) {
    const T most = bounded_exp(log_weight + reach(error) + reach(query.lse));
    p.variance = query.wide != 0 ? 0 : p.variance;
    p.systematic = query.wide != 0 ? most - weight : p.systematic;
  }
  return where(score.value > -kInfinity, p);
}

// Δ is either Σ P dP, or Σ dO O with the stored O, and gets the errors of both ways. They are
// summed over the keys and over the channels.
template <class T>
struct DeltaErrors {
  T variance{};
  T sigma{};  // of dP, whose errors may be alike for all keys
  T systematic{};

  // The errors of P enter as Σ δP dP, which keeps their correlation across channels.
  ATTNCHECK_HOST_DEVICE void add_key(const Uncertain<T>& p, T ties, const Uncertain<T>& dp) {
    variance += p.variance * ties * square(dp.value);
    sigma += p.value * sqrt(dp.variance);
    systematic += p.systematic * abs(dp.value) + p.value * dp.systematic;
  }

  // `stored` has the error of rounding O alone.
  ATTNCHECK_HOST_DEVICE void add_channel(const Uncertain<T>& o, const Uncertain<T>& stored, T ties,
                                         T d_o) {
    variance += (stored.variance + o.variance + square(o.systematic)) * max(ties, 1) * square(d_o);
    systematic += stored.systematic * abs(d_o);
  }
};

// Δ over `width` channels, with the errors of the denominator and of its own additions.
ATTNCHECK_HOST_DEVICE inline Scalar delta_of(const QueryState<double>& query,
                                             const DeltaErrors<double>& errors, double width,
                                             double step) {
  const Scalar delta{query.delta.value, errors.variance + square(errors.sigma), errors.systematic};
  return with_relative(
      delta, delta.value,
      Scalar{.variance = query.lse.variance, .systematic = (query.terms + width) * step});
}

// The LSE's derivative by a score is that score's weight, so its gradient comes off Δ.
ATTNCHECK_HOST_DEVICE inline Scalar through_lse(Scalar delta, double d_lse) {
  delta.systematic += 2 * kEpsilon * (abs(delta.value) + abs(d_lse));
  delta.value -= d_lse;
  return delta;
}

// scale · P (dP − Δ). Along a query's line the error of Δ is one and the same, and `query_gradient`
// adds its variance to the sum instead.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> score_gradient(const Uncertain<T>& p, const Uncertain<T>& dp,
                                                  const Uncertain<T>& delta, double scale,
                                                  bool along_query) {
  const T difference = dp.value - delta.value;
  const T both = dp.variance + delta.variance;
  const T noise = along_query ? dp.variance : both;
  const T drift = dp.systematic + delta.systematic + 2 * kEpsilon * abs(difference);
  // The products of two errors count too, since dP − Δ itself may be 0.
  const T most = abs(difference) + drift + kReach * sqrt(both);
  return {.value = scale * p.value * difference,
          .variance = square(scale) * (p.variance * square(most) + square(p.value) * noise),
          .systematic = abs(scale) * (p.systematic * most + p.value * drift)};
}

// c dS may be rounded with or without its factor c, and dropout's.
ATTNCHECK_HOST_DEVICE inline Format score_gradient_format(Format format, double scale,
                                                          double dropout) {
  format.min_normal *= max(abs(scale), 1) / (1 - dropout);
  if (scale != 0) format.max *= min(abs(scale), 1);
  return format;
}

// One σ of Δ moves dQ by this times P K.
ATTNCHECK_HOST_DEVICE inline double delta_shift(const QueryState<double>& query, double scale) {
  return scale * sqrt(query.delta.variance);
}

// Within one query, the errors of Δ and of the LSE are single numbers.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> query_gradient(Uncertain<T> dq, T shift,
                                                  const QueryState<double>& query) {
  dq.variance += square(shift);
  return with_relative(dq, dq.value,
                       Scalar{.variance = query.lse.variance, .systematic = query.common_error()});
}

// dK or dV. `common` is the largest common error of the queries that are summed over.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> key_gradient(Uncertain<T> sum, double common) {
  sum.systematic += common * abs(sum.value);
  return sum;
}

}  // namespace attncheck::softmax
