// Gives the readings of a sweep their shapes and overlaps, and whole results their errors.
#pragma once

#include <map>

#include "reference/linear/scan/sweeps.hpp"

namespace attncheck::linear {

// Holds what it finds out about the operands of one scan, by their addresses. So an operand may not
// change once a result that depends on it is finished.
class Sweeps {
 public:
  Sweeps(const Scan& s, const Precision& precision) : s_(s), p_(precision) {}

  // `like` stands for x where x is only what cancellation left.
  Reading reading(const State& state, const Estimate& x, Side side, const Matrix* like = nullptr);

  // Adds the errors that a whole result shares, and those of underflow. `before_scale`: the
  // result is yet to be multiplied by the scale.
  Estimate finish(const State& state, Reading r, bool before_scale = false);
  // Takes it out of the state.
  Estimate last_state(State& state);

  const Vector& overlap_of(const Matrix& x, const Matrix& y);
  double largest_norm_of(const Estimate& x) { return summary(x).largest_norm; }

 private:
  struct Summary {
    Vector energies;  // of the rows
    double largest_norm;
    double largest_mean_square;
    double shared;  // the relative variance, where errors repeat from token to token
  };

  // It also checks the operand's range.
  const Summary& summary(const Estimate& x);

  const Scan& s_;
  const Precision& p_;
  std::map<const Estimate*, Summary> summaries_;
  std::map<std::pair<const Matrix*, const Matrix*>, Vector> overlaps_;
};

}  // namespace attncheck::linear
