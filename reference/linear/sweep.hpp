// A state together with all that is written to it, from which whole results get their errors.
#pragma once

#include "reference/linear/state.hpp"

namespace attncheck::linear {

inline Side opposite(Side side) { return side == Side::key ? Side::value : Side::key; }

double largest_norm(const Matrix& rows);

// What a sweep writes: S += k vᵀ.
struct Pair {
  const Estimate* k;
  const Estimate* v;

  [[nodiscard]] const Matrix& on(Side side) const { return (side == Side::key ? k : v)->value; }
};

class Sweep : public State {
 public:
  Sweep(const Scan& s, const Estimate& initial, const Pace& pace, const Precision& precision,
        std::vector<Pair> pairs);

  // `like` stands for x where x is only what cancellation left.
  [[nodiscard]] Reading reading(const Estimate& x, Side side, const Matrix* like = nullptr) const;

  // Adds the errors that a whole result shares, and those of underflow. `before_scale`: the
  // result is yet to be multiplied by the scale.
  [[nodiscard]] Estimate finish(Reading r, bool before_scale = false) const;
  [[nodiscard]] Estimate last_state() const;

 private:
  const Scan& s_;
  std::vector<Pair> pairs_;
};

}  // namespace attncheck::linear
