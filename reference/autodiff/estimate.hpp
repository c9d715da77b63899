// A matrix in fp64 with the variance of a kernel's error in each element, and arithmetic on it.
#pragma once

#include "reference/autodiff/error_terms.hpp"
#include "reference/autodiff/matrix.hpp"

namespace attncheck::autodiff {

// One token in each row. A side of 1 broadcasts.
struct Estimate {
  Matrix value;
  Matrix variance;
  double correlated_tokens = 1;    // how many successive tokens may share an error
  double correlated_channels = 1;  // how many channels of a token may share an error or a mean

  // Elements are counted row by row.
  [[nodiscard]] Scalar at(int64_t i) const { return {value(i), variance(i)}; }
  void set(int64_t i, Scalar x) {
    value(i) = x.value;
    variance(i) = x.variance;
  }
};

// Without error.
Estimate filled(int64_t rows, int64_t columns, double value);
// With elements that are yet to be set.
Estimate unset(int64_t rows, int64_t columns);
Estimate unset_like(const Estimate& x);

// Each of these includes its own fp32 rounding.
Estimate product(const Estimate& a, const Estimate& b);
Estimate product_with_value(const Estimate& a, const Estimate& b);  // a's error is left out
Estimate scaled(const Estimate& x, double factor);
Estimate sum(const Estimate& a, const Estimate& b);
// Sums along each side that is 1 in the wanted shape, and repeats along each that is 1 in x.
Estimate reshaped(Estimate x, int64_t rows, int64_t columns);

// Σ x² of each row.
Vector squared_norms(const Matrix& x);
double largest_norm(const Matrix& x);

// Whether a kernel's value of any element can exceed that size.
bool can_exceed(const Estimate& x, double size);

}  // namespace attncheck::autodiff
