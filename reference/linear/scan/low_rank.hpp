// What a low-rank step reads from the state and writes back: y = Sᵀa, or backward, dy = dSᵀb. A
// chunked kernel finds it for a whole chunk by a triangular solve, whose errors are here.
#pragma once

#include "reference/linear/scan/sweeps.hpp"

namespace attncheck::linear {

struct Feedback {
  Reading reading;
  Matrix sizes;        // the squares of the right-hand sides that enter each token's solution
  Matrix opening;      // Σ x² S² over the first state, by step in the first chunk; then a row of 0
  Estimate written;    // with only the errors that are new at its token
  Matrix carried;      // the variance that it takes from the state, channel by channel
  Vector gates_share;  // in the delta rule's forward pass: the noise that all channels' gates have

  [[nodiscard]] const double* opening_at(const Pace& pace, int64_t t) const {
    return row_of(opening, std::min(pace.token_at(t), opening.rows() - 1));
  }

  // After the reading of those value channels, of whose variance `fresh` is not the state's.
  void solve(const State& state, int64_t t, Range channels, const double* fresh);
};

// `sums` are those of `unerased_sums`. The delta rule's forward pass has none: it starts from v.
Feedback make_feedback(const State& state, Reading reading, const Matrix& sums);

// The squares of the terms that a solution y is the sum of, at least.
Matrix term_sizes(const Feedback& feedback, const Matrix& y, const Pace& pace);

// Of v + y, where both are rounded before they cancel.
inline double cancelled_variance(double y, double v, double variances, double operand) {
  return variances + operand * (square(y) + square(v));
}

// For a reading along the values, given its overlap with v. A rounded element of the inverse scales
// a whole row of v, so that error follows v's mean even where y has lost it.
void add_solve_overlap(Reading& reading, const Vector& with_v);

// Σ (x·k) v over about one chunk of decayed tokens, of which none is erased.
Matrix unerased_sums(const Scan& s, const Pace& pace, const Matrix& x, const Matrix& k,
                     const Matrix& v);

}  // namespace attncheck::linear
