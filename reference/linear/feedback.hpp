// What a low-rank step reads from the state and writes back: y = Sᵀa, or backward, dy = dSᵀb. A
// chunked kernel finds it for a whole chunk by a triangular solve, whose errors are here.
#pragma once

#include "reference/linear/state.hpp"

namespace attncheck::linear {

struct Feedback {
  Reading reading;
  Matrix sizes;      // the squares of the right-hand sides that enter each token's solution
  Matrix opening;    // Σ x² S² over the first state, for the tokens of the first chunk
  Estimate written;  // with only the errors that are new at its token
  Matrix carried;    // the variance that it takes from the state, channel by channel

  void read(State& state, int64_t t);
};

// `own` and `passed` are the squares of each token's right-hand side, as that token and as the
// following ones see it.
Matrix solve_sizes(const Matrix& own, const Matrix& passed, const Pace& pace, Direction direction);

Feedback make_feedback(const Scan& s, const State& state, Reading reading, Matrix sizes,
                       const Pace& pace, Direction direction);

// For a reading along the values. A rounded element of the inverse scales a whole row of v, so that
// error follows v's mean even where y has lost it.
void add_solve_overlap(Reading& reading, const Matrix& v);

// Σ (x·k) v over about one chunk of decayed tokens, of which none is erased.
Matrix unerased_sums(const Scan& s, const Pace& pace, Direction direction, const Matrix& x,
                     const Matrix& k, const Matrix& v);

}  // namespace attncheck::linear
