// What a scan's error depends on beside its state: the precision, how long errors are remembered,
// and which tokens repeat.
#pragma once

#include "reference/linear/scan/pack.hpp"
#include "reference/linear/scan/scan.hpp"

namespace attncheck::linear {

enum class Direction { forward, backward };

inline Pack row_pack(const Matrix& x, int64_t t, int64_t i) {
  return load(row_of(x, t), i, x.cols());
}

// For a matrix that has either a column for each channel or one for all.
inline Pack channel_pack(const Matrix& x, int64_t t, int64_t i) {
  return x.cols() == 1 ? simd::splat(x(t, 0)) : row_pack(x, t, i);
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

struct Decays {
  Matrix kept;     // eᵍ
  Vector slowest;  // the largest of each row
};

Decays decays_of(const Matrix& g);

// One direction of a scan, with a row for each token.
struct Pace {
  const Decays* decays;
  Direction direction;
  Matrix noise;       // the relative variance that the step adds to the decayed state
  Vector retained;    // the share of the error's variance that the low-rank term leaves
  Vector ties;        // the weight of a token's variance, where equal tokens err alike
  Vector recent;      // the share of an error along the keys that is not yet erased
  double memory = 1;  // the most tokens that the state remembers
  double drift = 0;   // the relative bias of its oldest part

  [[nodiscard]] int64_t tokens() const { return noise.rows(); }
  [[nodiscard]] int64_t token_at(int64_t step) const {
    return direction == Direction::forward ? step : tokens() - 1 - step;
  }
};

Pace pace_of(const Scan& s, const Precision& precision, const Decays& decays, Direction direction);

}  // namespace attncheck::linear
