// The activations that the linear family applies inside a kernel, and their derivatives.
#pragma once

#include "kernels/device/arithmetic.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear {

// 1 / (1 + e^-x), which is also the derivative of softplus. No exponent is positive.
ATTNCHECK_DEVICE float sigmoid(float x) {
  const float e = exponential(-__builtin_fabsf(x));
  return (x < 0 ? e : 1) / (1 + e);
}

// 1 - sigmoid(x) would cancel.
ATTNCHECK_DEVICE float sigmoid_slope(float x) { return sigmoid(x) * sigmoid(-x); }

// log(1 + e^x) = max(x, 0) + log(1 + e^-|x|). The quotient undoes the rounding of 1 + e.
ATTNCHECK_DEVICE float softplus(float x) {
  const float e = exponential(-__builtin_fabsf(x));
  const float sum = 1 + e;
  return larger(x, 0.0F) + (sum == 1 ? e : natural_log(sum) * (e / (sum - 1)));
}

ATTNCHECK_DEVICE float silu(float x) { return x * sigmoid(x); }
ATTNCHECK_DEVICE float silu_slope(float x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }

// The factor of l2norm: y = x l2norm_factor(sum of x^2).
ATTNCHECK_DEVICE float l2norm_factor(float squares) { return 1 / __builtin_sqrtf(squares + 1e-6F); }

// One element of dx, where `along` is the sum of y dy.
ATTNCHECK_DEVICE float l2norm_gradient(float y, float dy, float along, float factor) {
  return (dy - y * along) * factor;
}

}  // namespace linear
}  // namespace attncheck::inline ATTNCHECK_TARGET
