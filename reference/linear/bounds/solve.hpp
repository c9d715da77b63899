// The errors of the triangular solve by which a chunked kernel finds y = Sᵀa.
#pragma once

#include "reference/linear/bounds/precision.hpp"

namespace attncheck::linear {

// Of the right-hand side, the inverse and their product.
inline constexpr double kSolveRoundings = 3;

// The variance that is new in y. `read` is that of Sᵀa from an exact state, `initial2` is Σ a² S²
// over the initial state, and `rhs2` the squares of the right-hand sides that reach the token.
ATTNCHECK_HOST_DEVICE inline double solve_variance(double read, double initial2, double rhs2,
                                                   const Precision& p) {
  return kSolveRoundings * (larger(read, p.operand * initial2) + p.operand * rhs2 + p.underflow);
}

// The delta rule's v + y. Both are rounded before they cancel.
ATTNCHECK_HOST_DEVICE inline Scalar corrected_value(Scalar y, Scalar v, const Precision& p) {
  return {y.value + v.value,
          y.variance + v.variance + p.operand * (square(y.value) + square(v.value))};
}

// ρ of a readout along the values. A rounded element of the inverse scales a whole row of v, so
// that error follows v's mean even where y has lost it. It is one among the solve's roundings and
// that of v itself.
ATTNCHECK_HOST_DEVICE inline double solve_overlap(double with_y, double with_v) {
  return with_y + larger(with_v - with_y, 0.0) / (kSolveRoundings + 1);
}

}  // namespace attncheck::linear
