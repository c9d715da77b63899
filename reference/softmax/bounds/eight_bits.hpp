// "Eight-bit operands" of docs/error-model.md: fp8 weights, Hopper's short accumulator, int8
// scores.
#pragma once

#include "reference/softmax/bounds/dot_products.hpp"
#include "reference/softmax/bounds/weights.hpp"

namespace attncheck::softmax {

// Hopper's fp8 tensor cores align this many products and the running sum with the largest of them,
// and cut each after 13 fraction bits.
inline constexpr int64_t kShortStepTerms = 32;
inline constexpr double kShortStep = 0x1p-13;
inline constexpr double kShortTileKeys = 128;  // after which the sum moves to fp32

// e4m3, as a weight meets it: relative to the running maximum, and times 256 unless it is unscaled.
ATTNCHECK_HOST_DEVICE inline Format fp8_weight_format(const Numerics& numerics) {
  return {.digits = 4, .min_normal = numerics.unscaled_fp8_weights ? 0x1p-6 : 0x1p-14, .max = 448};
}

// Its smallest normal number as a share of the row's denominator. No running maximum is above the
// row's last one.
ATTNCHECK_HOST_DEVICE inline double fp8_weight_floor(const Format& format,
                                                     const QueryState<double>& query) {
  return format.min_normal * exp(-query.log_sum);
}

// A score over d channels, in which no running sum and no product exceeds `largest`. Products of
// one sign are all cut the same way, by half a step on average.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> short_dot_product(Uncertain<T> dot, T largest, double d) {
  const double cuts = d + d / kShortStepTerms + 1;
  dot.variance += cuts / 3 * square(kShortStep * largest);
  dot.systematic += cuts / 2 * kShortStep * abs(dot.value);
  return dot;
}

// Σ P V, whose terms add up to `size` in absolute value. Within a tile, each term loses at most a
// step of that tile's share of `size`. If the sum `stays_short`, it loses a step of `span` too. No
// term loses more than itself.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> short_value_sum(Uncertain<T> sum, T size, T span, double terms,
                                                   bool stays_short) {
  const T lost = (min(terms, kShortTileKeys) + 1) * size + (stays_short ? terms : 0) * span;
  sum.systematic += min(kShortStep * lost, size);
  return sum;
}

// Of an element of a group whose largest is at most `largest`: it moves to a multiple of 1/127 of
// that. `centred`: the difference from the mean is rounded to `work` first.
ATTNCHECK_HOST_DEVICE inline double int8_element_variance(double largest, bool centred,
                                                          const Format& work) {
  return square(largest) * (1 / (12.0 * 127 * 127) + (centred ? variance_of(work) : 0));
}

// The variance of a·b over d channels, from those of their elements and their squared norms.
template <class T>
ATTNCHECK_HOST_DEVICE T int8_dot_variance(double of_a, double a_norm2, double of_b, T b_norm2,
                                          double d) {
  return of_a * b_norm2 + of_b * a_norm2 + d * of_a * of_b;
}

}  // namespace attncheck::softmax
