// Prepares the readouts of a sweep, and afterwards adds the errors that its steps leave out.
#pragma once

#include <map>

#include "reference/linear/scan/sweeps.hpp"

namespace attncheck::linear {

// Holds what it finds out about the operands of one scan, by their addresses. So an operand may not
// change once a result that depends on it is finished.
class ResultErrors {
 public:
  ResultErrors(const Scan& s, const Precision& precision) : s_(s), p_(precision) {}

  // Where x is only what a cancellation left, `like` stands in for it in the overlap.
  Readout start_readout(const State& state, const Estimate& x, Side side,
                        const Matrix* like = nullptr);

  // Adds the errors that a whole result shares, and those of underflow. `before_scale`: the
  // result is yet to be multiplied by the scale.
  Estimate finish(const State& state, Readout r, bool before_scale = false);
  // The same for the last state, which it moves out of `state`.
  Estimate last_state(State& state);

  const Vector& overlap_of(const Matrix& x, const Matrix& y);

  struct Summary {
    Vector norms2;  // Σ x² of each row
    double largest_norm;
    double largest_mean_square;
    double shared;  // the relative variance, where errors repeat from token to token
  };

  // It also checks the operand's range.
  const Summary& summary(const Estimate& x);

 private:
  const Scan& s_;
  const Precision& p_;
  std::map<const Estimate*, Summary> summaries_;
  std::map<std::pair<const Matrix*, const Matrix*>, Vector> overlaps_;
};

}  // namespace attncheck::linear
