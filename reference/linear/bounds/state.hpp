// How a token changes the variance of the state's error, and how much of it a readout takes.
// `Number` is double, or an Eigen array with one double for each of several key channels.
#pragma once

#include "reference/linear/bounds/precision.hpp"

namespace attncheck::linear {

// Decaying, writing and reading all multiply something by a factor that many elements share.
template <class Number>
struct Factor {
  Number value;
  Number by_value2;    // the variance that a product gets for each unit of its other side's square
  Number by_variance;  // and for each unit of that side's variance
};

template <class Number>
ATTNCHECK_HOST_DEVICE Uncertain<Number> times(const Factor<Number>& f, const Uncertain<Number>& x) {
  return {f.value * x.value, f.by_value2 * (x.value * x.value) + f.by_variance * x.variance};
}

// S ← eᵍ S. `noise` is κ, the step's own relative variance, and `retained` is λ.
template <class Number>
ATTNCHECK_HOST_DEVICE Factor<Number> decay_factor(const Number& decay, const Number& noise,
                                                  double retained) {
  return {decay, decay * decay * noise, decay * decay * retained};
}

// The k of S += k vᵀ. A term is rounded twice on its way into a chunk's sum: as k eᵍ and as q·k.
// `repeats` is n, the weight of a token whose earlier copies round alike.
template <class Number>
ATTNCHECK_HOST_DEVICE Factor<Number> write_factor(const Uncertain<Number>& k, double repeats,
                                                  const Precision& p) {
  const Number k2 = k.value * k.value;
  const Number variance = k.variance + p.underflow;
  return {k.value, repeats * (2 * p.operand * k2 + variance), repeats * (k2 + variance)};
}

// The x of Sᵀx or S x. `size2` is x², or the squares of the terms that x is the sum of. `overlap`
// is ρ, the number of channels in which the state's errors add up.
template <class Number>
ATTNCHECK_HOST_DEVICE Factor<Number> read_factor(const Uncertain<Number>& x, const Number& size2,
                                                 double overlap, const Precision& p) {
  return {x.value, p.operand * (x.value * x.value) + x.variance, overlap * size2 + x.variance};
}

// An element's variance after an error that was read from the state is written back along k. That
// erases the element's own error, as λ has it. But it is new to an element that had less, or that
// decays faster than what was read: `relative_decay` is the ratio of the two decays.
template <class Number>
ATTNCHECK_HOST_DEVICE Number written_back_variance(const Number& own, double read, const Number& k,
                                                   const Number& relative_decay) {
  const Number faster = k * k * (1 - relative_decay * relative_decay);
  return larger<Number>(own + read * faster, read * (k * k));
}

// A part of κ. A chunked kernel's decay is the difference of two rounded sums of log gates, whose
// errors a whole row of the state shares. `cumulative` is Σ |g| over the last chunk.
ATTNCHECK_HOST_DEVICE inline double cumulative_gate_noise(double cumulative) {
  return 2 * square(kEpsilon * cumulative);
}

// η, the relative error of eᵍ and of the addition in one step.
ATTNCHECK_HOST_DEVICE inline double step_error(double g) {
  return kEpsilon * (g == 0 ? 1 : 4 + 2 * fabs(g));
}

// Another part of κ. η can have one sign at every step. Its worst case, η times the number of
// tokens that the state remembers, is 3 σ.
ATTNCHECK_HOST_DEVICE inline double remembered_noise(Scalar g, double memory) {
  return (square(step_error(g.value)) * (1.0 / 9) + g.variance) * (1 + 2 * memory);
}

// λ, if a step leaves this share of an error's variance. A chunk erases none of its own errors, so
// each lives one chunk longer.
ATTNCHECK_HOST_DEVICE inline double retained_in_chunks(double share, double chunk) {
  return 1 - (1 - share) / (1 + chunk * (1 - share));
}

// Over a chunk, in units of `underflow`: a score, either written operand and the x that reads them
// can each underflow, however little of them the decay leaves. `own2` is the mean square of the
// operand on x's side of the state, and `other2` that of the other.
template <class Number>
ATTNCHECK_HOST_DEVICE Number chunk_underflows(const Number& x_norm2, const Number& overlap,
                                              double score2, double own2, double other2,
                                              double chunk) {
  return chunk * ((score2 + x_norm2) * other2 + x_norm2 * overlap * own2);
}

}  // namespace attncheck::linear
