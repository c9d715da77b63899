// The gradient of a scan's log gates, as kernels find it: a reverse cumulative sum of q·dq − k·dk.
#pragma once

#include "reference/linear/scan/sweeps.hpp"

namespace attncheck::linear {

class GateGradient {
 public:
  explicit GateGradient(const Scan& s);

  // A vector on the state's key side, times its own gradient: `sign` is 1 for one that reads the
  // state and −1 for one that is written. `before`: it does so before its token's decay.
  void add(const Estimate& x, const Estimate& dx, double sign, bool before);

  // `last` is Σ S dS over each key channel's row of the final state, and `backward` the
  // `mean_squares` of dS. `correlated` is how many elements of the two states may share an error.
  Estimate finish(const Vector& last, const State& forward, const Estimate& backward,
                  double correlated);

 private:
  const Scan& s_;
  Matrix differences_;     // dg at a token, less dg at the next
  Matrix within_chunk_;    // the variance from the terms of a token's own chunk
  Vector whole_sequence_;  // the variance of the terms of all tokens
};

}  // namespace attncheck::linear
