// A state and the variance of its error, as one sweep over the tokens changes and reads them.
#pragma once

#include "reference/linear/pace.hpp"

namespace attncheck::linear {

// Which side of the state a vector is summed against: Sᵀx or S x.
enum class Side { key, value };

// One product with the state at every token.
struct Reading {
  const Estimate* x;
  Side side;
  Vector overlap;  // of x with what is written on its side
  Matrix size2;    // x², or where not empty, the squares of the terms that x is the sum of
  Estimate out;
};

// The means over each key channel's row, for each token, before its decay.
struct Energies {
  Matrix value2;
  Matrix variance;
};

class State {
 public:
  State(const Estimate& initial, const Pace& pace, const Precision& precision);

  void decay(int64_t t);
  // S += k vᵀ
  void write(const Estimate& k, const Estimate& v, int64_t t);
  // An error that was read from the state is written back along k. That erases an element's own
  // error, as the pace has it, but is new to one that had less or that decays faster than what was
  // read. `undecayed`: the reading skips the token's decay.
  void leak(const Estimate& k, const Matrix& variance, int64_t t, bool undecayed);
  void read(Reading& reading, int64_t t);

  // The part of the last Sᵀx's variance that the state's own error has no share in.
  [[nodiscard]] const Vector& fresh() const { return fresh_; }
  [[nodiscard]] const Precision& precision() const { return precision_; }
  [[nodiscard]] const Estimate& now() const { return now_; }
  [[nodiscard]] const Energies& energies() const { return energies_; }
  // Of any element so far.
  [[nodiscard]] double largest() const;

 private:
  const Pace& pace_;
  const Precision& precision_;
  Estimate now_;  // [dv, d]
  Energies energies_;
  Vector fresh_;
  Vector peaks_;    // the largest square in each key channel
  Matrix scratch_;  // three rows, each as long as the longer side
};

}  // namespace attncheck::linear
