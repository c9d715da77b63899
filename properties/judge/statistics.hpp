// Tests over many elements, for errors that are too small for any one bound but do not average out.
#pragma once

#include <string>

#include "properties/judge/bound.hpp"

namespace attncheck::inline properties {

struct Drift {
  double share = 0;  // of its limit: above 1 fails
  std::string message;
  std::string where;
};

// The RMS of error / σ, its signed mean and its slope against the wanted value, over the whole
// tensor and at each index of each axis: the one that comes nearest to its limit.
Drift largest_drift(const Comparison& x);

}  // namespace attncheck::inline properties
