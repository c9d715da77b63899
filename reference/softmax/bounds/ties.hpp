// "Rounded weights, and ties" of docs/error-model.md.
#pragma once

#include "reference/softmax/bounds/uncertain.hpp"

namespace attncheck::softmax {

// A line has at most this many bins with over 1/kHeavy of its weight, and for so few the worst-case
// sum is smaller than z σ, since z² / 3 > kHeavy.
inline constexpr double kHeavy = 12;

// A bin is a quarter of an ulp wide: further apart, rounding errors no longer correlate.
template <class T>
ATTNCHECK_HOST_DEVICE auto bin_of(T x, const Format& format) {
  // Bins begin this many of fp64's ulps below round numbers, so that weights of 1 or 1/8 share a
  // bin whatever their last bits are.
  constexpr uint64_t kEdge = 1 << 16;
  return (bits_of(abs(x) + format.min_normal) + kEdge) >> (52 - (format.digits - 1) - 2);
}

// How many bins a line of this length counts in. Bins that lie that far apart share a count.
ATTNCHECK_HOST_DEVICE inline uint64_t bins_for(int64_t length) {
  uint64_t bins = 1;
  while (int64_t(bins) < min(16 * length, int64_t{1} << 30)) bins *= 2;
  return bins;
}

// The rounding of one line of P or dS, whose sizes add up to `total`.
struct LineRounding {
  // `truncation` is one more relative variance.
  ATTNCHECK_HOST_DEVICE LineRounding(const Format& format, double truncation, double total)
      : u(format.u()),
        min_normal(format.min_normal),
        truncation(truncation),
        heavy(total / kHeavy) {}

  // `ties` is the count of x's bin. A heavy bin goes into β, any other into the variance.
  template <class T>
  ATTNCHECK_HOST_DEVICE Uncertain<T> operator()(Uncertain<T> x, T size, T ties) const {
    const T worst = min(u * max(size, min_normal), size);
    const T summed = ties * size > heavy ? worst : 0;
    x.systematic += summed + min(size, kFlush);
    x.variance += square(worst - summed) * (1.0 / 3) + truncation * square(x.value);
    return x;
  }

  double u;
  double min_normal;
  double truncation;
  double heavy;
};

// The variance with which x enters a sum Σ x b, since (Σ of m errors)² ≤ m Σ error². `cast` is the
// relative variance of b, and `copies` counts the rows that equal b's.
template <class T>
ATTNCHECK_HOST_DEVICE T tied_variance(const Uncertain<T>& x, T ties, double cast, T copies) {
  return x.variance * ties + cast * square(x.value) * max(ties, copies);
}

}  // namespace attncheck::softmax
