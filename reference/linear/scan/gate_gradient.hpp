// The gradient of a scan's log gates, as kernels find it: a reverse cumulative sum of q·dq − k·dk.
#pragma once

#include "reference/linear/scan/sweeps.hpp"

namespace attncheck::linear {

class GateGradient {
 public:
  GateGradient(const Scan& s, const Precision& precision);

  // A vector on the state's key side, times its own gradient: `sign` is 1 for one that reads the
  // state and −1 for one that is written. `before`: it does so before its token's decay.
  void add(const Estimate& x, const Estimate& dx, double sign, bool before);

  // `last` is Σ S dS over each key channel's row of the final state. `alike` is how many elements
  // of the two states may share an error.
  Estimate finish(const Vector& last, const Pace& pace, const Energies& forward,
                  const Energies& backward, double alike);

 private:
  const Scan& s_;
  const Precision& precision_;
  Matrix steps_;  // dg at a token, less dg at the next
  Matrix near_;   // the variance from the terms of a token's own chunk
  Vector far_;    // and from those of all tokens
};

}  // namespace attncheck::linear
