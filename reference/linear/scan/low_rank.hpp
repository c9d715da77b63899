// The low-rank term of the delta rule and of RWKV-7, which reads y = Sᵀa from the state and writes
// it back along b; backward, dy = dSᵀb. A chunked kernel finds a whole chunk's y by a triangular
// solve.
#pragma once

#include "reference/linear/scan/sweeps.hpp"

namespace attncheck::linear {

struct LowRank {
  Readout readout;
  Matrix rhs2;       // the squares of the right-hand sides that enter each token's solution
  Matrix initial2;   // Σ a² S² over the initial state, by step in the first chunk; then a row of 0
  Estimate written;  // with only the errors that are new at its token
  Matrix inherited;  // the variance that it takes from the state, channel by channel
  Vector shared_noise;  // in the delta rule's forward pass: the κ that all channels' gates have

  [[nodiscard]] auto initial2_at(const ErrorGrowth& growth, int64_t t) const {
    return initial2.row(std::min(growth.token_at(t), initial2.rows() - 1));
  }

  // Sets `written` and `inherited` from the readout of those value channels. `fresh` is the part of
  // its variance that does not come from the state's own error.
  void solve(const State& state, int64_t t, Range channels, const Vector& fresh);
  // The squares of the terms that the solution y is the sum of, at least.
  [[nodiscard]] Matrix term_squares(const Matrix& y, const ErrorGrowth& growth) const;
};

// `rhs` is from `right_hand_sides`. The delta rule's forward pass needs none: it starts from v.
LowRank start_low_rank(const State& state, Readout readout, const Matrix& rhs);

// What the solve starts from: Σ (x·k) v over about one chunk of decayed tokens, none of them
// erased.
Matrix right_hand_sides(const Scan& s, const ErrorGrowth& growth, const Matrix& x, const Matrix& k,
                        const Matrix& v);

}  // namespace attncheck::linear
