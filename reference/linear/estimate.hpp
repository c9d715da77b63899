// A matrix in fp64 with the variance of a kernel's error in each element, and arithmetic on it.
// docs/linear-error-model.md derives the rules.
#pragma once

#include "reference/uncertain.hpp"

namespace attncheck::linear {

inline constexpr double kEpsilon = kFp32.u();
// A number below the smallest normal one may become 0.
inline constexpr double kFlushVariance = square(kFp32.min_normal);

// One token in each row. A side of 1 broadcasts.
struct Estimate {
  Matrix value;
  Matrix variance;
  double run = 1;      // how many successive tokens may share an error
  double aligned = 1;  // how many channels of a token may, or share a mean: see `overlap`
};

Estimate exact(Matrix value);
Estimate filled(int64_t rows, int64_t columns, double value);

// Each of these includes its own fp32 rounding.
Estimate product(const Estimate& a, const Estimate& b);
Estimate scaled(Estimate x, double factor);
Estimate sum(const Estimate& a, const Estimate& b);
// Sums along each side that is 1 in the wanted shape, and repeats along each that is 1 in x.
Estimate reshaped(Estimate x, int64_t rows, int64_t columns);

// The variance of a sum of terms, of which `alike` may share an error. `energy` is Σ term².
// Terms that add up may have errors that do too.
inline double summed_variance(double variances, double alike, double total, double energy) {
  return variances * std::max(alike, energy > 0 ? square(total) / energy / 3 : 0);
}

// For each token, (x·y)² / Σ x²y² over the y of its neighbours: about 1 for centred rows, and up to
// their length for rows with a common mean.
Vector overlap(const Matrix& x, const Matrix& y);
double mean_overlap(const Matrix& x, const Matrix& y);

void add_rounding(Estimate& x, const Format& format);
// Whether a kernel's value of any element can exceed that size.
bool can_exceed(const Estimate& x, double size);

}  // namespace attncheck::linear
