// A sweep takes a state, with the variance of its error, through all tokens. A scan has three.
#pragma once

#include "reference/linear/scan/error_growth.hpp"

namespace attncheck::linear {

// The product of x with the state at every token, such as o = Sᵀq.
struct Readout {
  const Estimate* x;
  Side side;
  Vector overlap;  // ρ of x with what is written on its side: see correlation.hpp
  Matrix size2;    // if not empty, the squares of the terms that x is the sum of, in place of x²
  Estimate out;
};

// What a sweep writes at every token: S += k vᵀ.
struct OuterProduct {
  const Estimate* k;
  const Estimate* v;

  [[nodiscard]] const Estimate& on(Side side) const { return side == Side::key ? *k : *v; }
};

struct State {
  const Scan& s;
  const Precision& precision;
  const ErrorGrowth& growth;
  std::vector<OuterProduct> writes;
  Estimate now;        // [dv, d]
  double largest = 0;  // of any element at any token
  // [t, d]: the means of S² and of S's variance over the value channels, before the token's decay.
  Estimate mean_squares;
};

struct LowRank;

// Only a scan that has an `a` uses y, dy, da and db.

// Finds o and y.
void sweep_forward(State& state, Readout& o, LowRank& y);
// Takes the state's gradient from the last token to the first. Each readout of the forward sweep
// becomes a write, and each write two readouts. The delta rule has no dk and dv of their own.
// It finds `mean_squares` too.
void sweep_backward(State& state, Readout& dk, Readout& dv, Readout& db, LowRank& dy);
// Forward again, for the gradients that need the state. It finds `mean_squares` too.
void sweep_again(State& state, Readout& dq, Readout& da, const LowRank& y);

}  // namespace attncheck::linear
