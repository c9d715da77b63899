// The softmax and its derivative, element by element, with their errors.
#pragma once

#include "reference/softmax/tiling/dot_products.hpp"

namespace attncheck::softmax {

// Below this error in an exponent, exp is treated as linear, times `bend`.
inline constexpr double kLinearLimit = 0.125;
// ex2.approx and __logf err by up to 2^-21, vector libm more.
inline constexpr double kExpError = 0x1p-20;
// Weights are kept above e^-230: far below what fp32 can hold, and their squares stay normal.
inline constexpr double kLowestLog = -230;
inline constexpr double kHighestLog = 100;  // past fp32's range

inline Pack bounded_exp(Pack x) { return exp(min(max(x, kLowestLog), kHighestLog)); }

// The error that reaches the exponent: the score's own, that of subtracting the maximum or the LSE
// in base 2, and that of exp.
struct ExponentError {
  explicit ExponentError(const Numerics& numerics)
      : of_exp(numerics.polynomial_exp ? square(0x1p-13) / 3 : 0),
        of_difference(numerics.half_sums ? variance_of(numerics.work) : 0) {}

  Uncertain operator()(const Uncertain& score, Pack top) const {
    return {.variance = score.variance + of_exp + of_difference * square(score.value - top),
            .bias = score.bias + 2 * kU * (abs(score.value) + abs(top)) + kExpError};
  }

  double of_exp;
  double of_difference;
};

// What the forward pass finds out about one query.
struct QueryState {
  Scalar lse{.value = -kInfinity};
  Scalar delta;          // Δ = Σ dO · O
  Scalar sink;           // the weight that no key gets
  double terms = 0;      // of the denominator
  double top = 0;        // the largest score
  double log_sum = 0;    // log Σ exp(score − top)
  double bend = 1;       // the most that second-order terms can multiply the error of a weight by
  double underflow = 0;  // what makes a weight of exp(score − a fixed shift), where there is one
  bool wide = false;     // the scores' errors are too large to be treated as linear

  // The relative error that the LSE gives to all the weights, as far as it is linear.
  [[nodiscard]] double common_error() const { return wide ? 0 : lse.bias; }
};

// Writes a line of P = softmax(S), as the forward pass normalises it. A score of −∞ is hidden, and
// `sink` is one more score, for which `p` needs a pack to spare.
QueryState softmax_line(DotLine s, int64_t packs, const Scalar& sink, const Numerics& numerics,
                        Line p);

// What the backward pass recalls of the query in each lane.
struct Recalled {
  Pack top{};
  Pack log_sum{};
  Pack bend{};
  Pack lse_noise{};  // a variance
  Uncertain delta;
  Pack wide_reach{};  // the LSE's, or 0 where errors are linear
  Pack underflow{};
  Pack common_error{};

  void set(int lane, const QueryState& query);
  static Recalled in_every_lane(const QueryState& query);
};

// P = exp(S − LSE), as the backward pass computes it again. Without `some_wide`, no lane is wide.
inline Uncertain recomputed_weight(const Uncertain& score, const Recalled& query,
                                   const ExponentError& exponent_error, bool some_wide) {
  const Pack log_weight = score.value - query.top - query.log_sum;
  const Pack weight = bounded_exp(log_weight);
  const Uncertain error = exponent_error(score, query.top + query.log_sum);
  // The LSE's error differs from query to query; the caller adds its common part to the sum.
  const Pack bent = query.bend * weight;
  Uncertain p{.value = weight,
              .variance = square(bent) * (error.variance + query.lse_noise),
              .bias = bent * error.bias};
  if (some_wide) {
    const Pack most = bounded_exp(log_weight + reach(error) + query.wide_reach);
    p.variance = query.wide_reach != 0 ? 0 : p.variance;
    p.bias = query.wide_reach != 0 ? most - weight : p.bias;
  }
  return where(score.value > -kInfinity, p);
}

// scale · P (dP − Δ). Along a query's line the error of Δ is one and the same, and the caller adds
// its variance to the sum instead.
inline Uncertain score_gradient(const Uncertain& p, const Uncertain& dp, const Uncertain& delta,
                                double scale, bool along_query) {
  const Pack difference = dp.value - delta.value;
  const Pack both = dp.variance + delta.variance;
  const Pack noise = along_query ? dp.variance : both;
  const Pack drift = dp.bias + delta.bias + 2 * kU * abs(difference);
  // The products of two errors count too, since dP − Δ itself may be 0.
  const Pack most = abs(difference) + drift + kReach * sqrt(both);
  return {.value = scale * p.value * difference,
          .variance = square(scale) * (p.variance * square(most) + square(p.value) * noise),
          .bias = std::abs(scale) * (p.bias * most + p.value * drift)};
}

}  // namespace attncheck::softmax
