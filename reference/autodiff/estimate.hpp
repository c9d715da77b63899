// A matrix in fp64 with the variance of a kernel's error in each element, and arithmetic on it.
// docs/linear-error-model.md derives the rules.
#pragma once

#include "reference/autodiff/matrix.hpp"
#include "reference/profile.hpp"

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

// The variance of a sum of terms, of which `alike` may share an error. `energy` is Σ term².
// Terms that add up may have errors that do too.
inline double summed_variance(double variances, double alike, double total, double energy) {
  const double adding_up = square(total) / (3 * energy);
  return variances * (energy > 0 && adding_up > alike ? adding_up : alike);
}

// For each token, (x·y)² / Σ x²y² over the y of its neighbours: about 1 for centred rows, and up to
// their length for rows with a common mean.
Vector overlap(const Matrix& x, const Matrix& y);
// The same over the other tokens of its chunk, of which a distant one may match it. A last chunk
// that is short reaches back into the one before.
Vector chunk_overlap(const Matrix& x, const Matrix& y, int64_t chunk);
inline double mean_of(const Vector& overlap) { return overlap.size() > 0 ? overlap.mean() : 1; }

// Σ x² of each row.
Vector row_energies(const Matrix& x);
double largest_norm(const Vector& energies);

void add_rounding(Estimate& x, const Format& format);
// Whether a kernel's value of any element can exceed that size.
bool can_exceed(const Estimate& x, double size);
bool can_exceed(const Estimate& x, Range rows, double size);

}  // namespace attncheck::linear
