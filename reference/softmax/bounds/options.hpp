// "The options" of docs/error-model.md: softcap, ALiBi, biases, sinks and dropout.
#pragma once

#include "reference/softmax/bounds/backward.hpp"

namespace attncheck::softmax {

inline constexpr double kTanhError = 0x1p-21;             // absolute: of 1 − 2 / (exp(2x) + 1)
inline constexpr double kApproximateTanhError = 0x1p-11;  // relative: of tanh.approx

// The variance that storing x adds, where the profile stores scores.
template <class T>
ATTNCHECK_HOST_DEVICE T storing_variance(T x, const Numerics& numerics) {
  if (!numerics.scores) return T{};
  return variance_of(numerics.work) * square(max(abs(x), numerics.work.min_normal));
}

template <class T>
struct Capped {
  Uncertain<T> score;  // c tanh(s / c)
  Uncertain<T> slope;  // its derivative
};

template <class T>
ATTNCHECK_HOST_DEVICE Capped<T> softcap(const Uncertain<T>& s, double c, const Numerics& numerics) {
  constexpr int kFp32Digits = kFp32.digits;
  const bool approximate = numerics.approximate_tanh && numerics.work.digits < kFp32Digits;
  const double of_tanh = approximate ? square(kApproximateTanhError) / 3 : 0;
  const double per_c = 1 / c;
  const T t = tanh(s.value * per_c);
  const T steepest = (1 - square(tanh(max(abs(s.value) - reach(s), 0) * per_c))) * per_c;
  const Uncertain<T> error{
      .variance =
          square(steepest) * s.variance + of_tanh * square(t) + 3 * storing_variance(t, numerics),
      .systematic = steepest * s.systematic + kTanhError + 4 * kEpsilon * abs(t)};
  const T twice = 2 * (abs(t) + reach(error));
  return {.score = {c * t, c * c * error.variance, c * error.systematic},
          .slope = {1 - t * t, square(twice) * error.variance,
                    twice * error.systematic + 2 * kEpsilon}};
}

// dS times the softcap's slope. `weight` is P.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> through_softcap(const Uncertain<T>& ds,
                                                   const Uncertain<T>& slope, T weight,
                                                   const Uncertain<T>& delta, double scale) {
  Uncertain<T> x = product(ds, slope, size_of(slope));
  x.systematic += abs(scale) * weight * reach(delta) * reach(slope);
  return where(weight > 0, x);
}

// s + term, where a kernel may add as much as `size`.
ATTNCHECK_HOST_DEVICE inline Scalar add_to_score(Scalar s, double term, double size,
                                                 const Numerics& numerics) {
  s.systematic += 2 * kEpsilon * (abs(s.value) + abs(size));
  s.value += term;
  s.variance += storing_variance(s.value, numerics);
  return s;
}

// Under a causal mask FlashAttention adds slope · key, and leaves out the rest, which a row shares.
ATTNCHECK_HOST_DEVICE inline Scalar alibi(Scalar s, double slope, double position, double key,
                                          const Numerics& numerics) {
  const double term = -slope * abs(position - key);
  s = add_to_score(s, term, slope * (abs(position) + key), numerics);
  s.variance += storing_variance(term, numerics);
  return s;
}

// `cast` is the relative variance of casting the bias or the sink.
ATTNCHECK_HOST_DEVICE inline Scalar bias(Scalar s, double term, double cast,
                                         const Numerics& numerics) {
  s = add_to_score(s, term, term, numerics);
  s.variance += cast * square(term);
  return s;
}

ATTNCHECK_HOST_DEVICE inline Scalar sink(double score, double cast) {
  return {.value = score, .variance = abs(score) < kInfinity ? cast * square(score) : 0};
}

// Multiplies P or dP by keep · boost, where boost = 1 / (1 − rate). Like a weight, that factor may
// be rounded to `format`, which gives `rounded_boost`, and so may the product once more.
struct Dropout {
  // 1 − rate has the absolute error of a rate in fp32.
  ATTNCHECK_HOST_DEVICE Dropout(double boost, double rounded_boost, const Format& format)
      : factor{.value = boost,
               .systematic = (3 + boost) * kEpsilon * boost + abs(rounded_boost - boost)},
        u(format.u()),
        min_normal(format.min_normal) {}

  template <class T>
  ATTNCHECK_HOST_DEVICE Uncertain<T> operator()(const Uncertain<T>& x, T keep) const {
    Uncertain<T> y = where(keep == 1, product(x, factor, factor.value + factor.systematic));
    const T half_ulp = u * max(binade(y.value), min_normal);
    y.variance += square(min(half_ulp, abs(y.value))) * (1.0 / 3);
    return y;
  }

  Scalar factor;
  double u;
  double min_normal;
};

// A term of dbias or dsinks: dS, rounded once. No sum along the query follows, so it takes all of
// that query's errors.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> parameter_gradient(const Uncertain<T>& p, const Uncertain<T>& dp,
                                                      const QueryState<T>& query,
                                                      const Format& format) {
  Uncertain<T> ds = score_gradient(p, dp, query.delta, 1, false);
  ds.systematic += query.common_error() * abs(ds.value) +
                   format.u() * max(size_of(ds), format.min_normal) + kFlush;
  return ds;
}

// What such a term adds to the β of a sum of `terms` in fp32.
ATTNCHECK_HOST_DEVICE inline double parameter_sum_error(const Scalar& term, double terms) {
  return term.systematic + terms * kEpsilon * abs(term.value);
}

}  // namespace attncheck::softmax
