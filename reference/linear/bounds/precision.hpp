// The size of one rounding in a scan. The headers of this folder hold the terms of
// docs/linear-error-model.md as pure functions, which host code and device code may call.
#pragma once

#include "reference/autodiff/error_terms.hpp"

namespace attncheck::linear {

using namespace autodiff;

// What a numerics profile means for one scan. The host works it out, in scan/error_growth.cpp.
struct Precision {
  double fp32;        // the relative variance of a matrix product's own sums
  double operand;     // r: that of one rounding of its operand, with `fp32`
  double underflow;   // the absolute variance of that rounding
  double per_token;   // the relative variance that one token adds to the state
  double systematic;  // the relative error that all elements of a result may share
  Format format;      // of the operands
};

}  // namespace attncheck::linear
