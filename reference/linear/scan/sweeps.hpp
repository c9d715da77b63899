// A state and the variance of its error, and the three sweeps over the tokens that change and read
// them.
#pragma once

#include "reference/linear/scan/error_growth.hpp"

namespace attncheck::linear {

// Which side of the state a vector is summed against: Sᵀx or S x.
enum class Side { key, value };

inline Side opposite(Side side) { return side == Side::key ? Side::value : Side::key; }

// One product with the state at every token.
struct Reading {
  const Estimate* x;
  Side side;
  Vector overlap;  // of x with what is written on its side
  Matrix size2;    // x², or where not empty, the squares of the terms that x is the sum of
  Estimate out;
};

// What a sweep writes: S += k vᵀ.
struct Pair {
  const Estimate* k;
  const Estimate* v;

  [[nodiscard]] const Estimate& on(Side side) const { return side == Side::key ? *k : *v; }
};

// The means over each key channel's row, for each token, before its decay.
struct Energies {
  Matrix value2;
  Matrix variance;
};

struct State {
  const Scan& s;
  const Precision& precision;
  const Pace& pace;
  std::vector<Pair> pairs;
  Estimate now;        // [dv, d]
  double largest = 0;  // of any element so far
  Energies energies;
};

struct Feedback;

// The feedback and its readings count only in a scan that has an `a`.

// Finds o, y and `largest`.
void sweep_forward(State& state, Reading& o, Feedback& y);
// The mirror of that: each reading becomes a write, and each write two readings. Finds `largest`
// and `energies` too. The delta rule has no dk and dv of their own.
void sweep_backward(State& state, Reading& dk, Reading& dv, Reading& db, Feedback& dy);
// Forward again, for the gradients that need the state. Finds `energies` too.
void sweep_again(State& state, Reading& dq, Reading& da, const Feedback& y);

}  // namespace attncheck::linear
