// What a scan's error depends on beside its state: the precision, how long errors are remembered,
// and which tokens repeat.
#pragma once

#include "reference/linear/scan.hpp"

namespace attncheck::linear {

enum class Direction { forward, backward };

// The token that a sweep meets at this step.
inline int64_t token_at(Direction direction, int64_t step, int64_t tokens) {
  return direction == Direction::forward ? step : tokens - 1 - step;
}

struct Precision {
  double fp32;       // the relative variance of a matrix product's own sums
  double operand;    // and of one rounding of its operand, with `fp32`
  double underflow;  // the absolute variance of that rounding
  double carry;      // the relative variance that one token adds to the state
  double drift;      // the relative bias of a result
  Format format;     // of the operands
};

Precision precision_of(const Scan& s);

// One direction of a scan, with a row for each token.
struct Pace {
  Matrix kept;        // eᵍ
  Matrix noise;       // the relative variance that the step adds to the decayed state
  Vector retained;    // the share of the error's variance that the low-rank term leaves
  Vector ties;        // the weight of a token's variance, where equal tokens err alike
  Vector recent;      // the share of an error along the keys that is not yet erased
  double memory = 1;  // the most tokens that the state remembers
  double drift = 0;   // the relative bias of its oldest part

  [[nodiscard]] Vector decay(int64_t t, int64_t channels) const {
    return kept.cols() == 1 ? Vector::Constant(channels, kept(t, 0)) : Vector(kept.row(t));
  }
};

Pace pace_of(const Scan& s, const Precision& precision, Direction direction);

}  // namespace attncheck::linear
