// The softmax and its derivative, element by element, with their errors.
#pragma once

#include <cmath>

#include "reference/uncertain.hpp"

namespace attncheck {

struct Scalar {
  double value = 0;
  double variance = 0;
  double bias = 0;
};

inline double reach(const Scalar& x) { return x.bias + kReach * std::sqrt(x.variance); }

// Below this error in an exponent, exp is treated as linear, times `bend`.
inline constexpr double kLinearLimit = 0.125;

// What the backward pass knows of one query.
struct QueryState {
  Scalar lse{.value = -INFINITY};
  Scalar delta;        // Δ = Σ dO · O
  Scalar sink;         // the weight that no key gets
  double terms = 0;    // of the denominator
  double top = 0;      // the largest score
  double log_sum = 0;  // log Σ exp(score − top)
  double bend = 1;     // the most that second-order terms can multiply the error of a weight by
  bool wide = false;   // the scores' errors are too large to be treated as linear
};

// Writes line `i` of P = softmax(S), as the forward pass normalises it. A score of −∞ is hidden,
// and `sink` is one more score, which has no column.
QueryState softmax_line(const Lines& s, int64_t i, const Scalar& sink, const Numerics& numerics,
                        Lines& p);

// P = exp(S − LSE), as the backward pass computes it again.
Scalar recomputed_weight(const Scalar& score, const QueryState& query, const Numerics& numerics);

// scale · P (dP − Δ). Along a query's line the error of Δ is one and the same, and the caller adds
// its variance to the sum instead.
Scalar score_gradient(const Scalar& p, const Scalar& dp, const QueryState& query, double scale,
                      bool along_query);

inline Scalar element(const Lines& x, int64_t i, int64_t j) {
  return {.value = x.value(i, j), .variance = x.variance(i, j), .bias = x.bias(i, j)};
}

inline void assign(Lines& x, int64_t i, int64_t j, const Scalar& value) {
  x.value(i, j) = value.value;
  x.variance(i, j) = value.variance;
  x.bias(i, j) = value.bias;
}

}  // namespace attncheck
