// The error of dg, a cumulative sum whose terms cancel while their errors do not.
#pragma once

#include "reference/linear/bounds/precision.hpp"

namespace attncheck::linear {

// From the terms of the token's own chunk, given the sums of their variances, values and squares.
// Most of a term's roundings are those of a score or of a written operand. dq and dk share them, so
// they cancel like the terms themselves. docs/linear-error-model.md counts the third that is left.
ATTNCHECK_HOST_DEVICE inline double within_chunk_variance(double variances, double total,
                                                          double squares, double chunk) {
  const double correlated = summed_variance(1, 1, total, squares);
  return variances * (1.0 / 3) * (correlated < chunk ? correlated : chunk);
}

// The errors of the two stored states, S and its gradient dS, beyond their own variances.
struct StoredStates {
  double rounding;    // the relative variance of storing and multiplying them
  double underflow;   // the absolute variance of that
  double correlated;  // how many of their elements may share an error
};

// Between chunks, dg is eᵍ Σ S dS. This is the variance of one such term. `s2` and `ds2` hold the
// mean square and the mean variance of a row of each state, and `noise` is κ.
ATTNCHECK_HOST_DEVICE inline double between_chunks_variance(Scalar s2, Scalar ds2, double decay,
                                                            double noise, const StoredStates& x) {
  const double of_states =
      (x.rounding * s2.value + x.correlated * s2.variance + x.underflow) * ds2.value +
      (s2.value + s2.variance) * (x.correlated * ds2.variance + x.underflow);
  const double term2 = s2.value * ds2.value;
  return square(decay) * (of_states + x.correlated * noise * term2) + kFlushVariance * term2;
}

// A recurrent kernel sums over the whole sequence, but only this share of the terms' variances,
// which is fp32's.
ATTNCHECK_HOST_DEVICE inline double recurrent_share(double memory, const Precision& p) {
  return fmin(1.0, (p.fp32 + square(kEpsilon * memory)) / p.operand);
}

}  // namespace attncheck::linear
