// "Long sums" of docs/error-model.md, and the named roundings that add to them: Σ x b for O, dQ,
// dK and dV.
#pragma once

#include "reference/softmax/bounds/dot_products.hpp"

namespace attncheck::softmax {

// A running sum is followed exactly at every kChunk-th term.
inline constexpr int64_t kChunk = 64;

// The β of x, and the error of its addition within a chunk, per unit of |b|. Each addition errs by
// at most step · |running sum|, and a running sum is at most the span plus the absolute terms of
// its own chunk. One more rounding forms the product.
template <class T>
ATTNCHECK_HOST_DEVICE T systematic_of_term(T value, T systematic, double terms, double step) {
  return systematic + (min(terms, double{kChunk}) + 1) * step * abs(value);
}

// `sum` has the errors of its terms. `span` is the highest minus the lowest running sum, which
// bounds the sum of any run of whole chunks. `common` is a relative variance that all terms share.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> long_sum(Uncertain<T> sum, T span, double terms, double common,
                                            const Numerics& numerics) {
  // tf32 may truncate the two operands of the scores and the two of this product, by u on average.
  const double shrinkage = numerics.tf32_operands ? 4 * kTf32Roundoff : 0;
  sum.systematic += terms * (numerics.step * span + kFlush);
  return with_relative(sum, sum.value, Scalar{.variance = common, .systematic = shrinkage});
}

// `energy` is Σ (partial sum)², over that many heads, or over splits of the keys if there are 0.
// Equal parts round alike, so their errors may add up like the total.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> partials(Uncertain<T> sum, T energy, double heads,
                                            const Format& work) {
  const T rounded = max(energy, square(sum.value));
  const double least = square(work.min_normal);
  sum.variance += variance_of(work) * (heads > 0 ? rounded + heads * least : max(rounded, least));
  return sum;
}

// `block_sums`, `half_sums` and `fp16_value_sums`: the running sum is rounded to `format` that many
// times. `energy` is Σ (x b)².
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> rounded_running_sum(Uncertain<T> sum, T span, T energy,
                                                       double roundings, const Format& format) {
  // Equal terms round alike, by up to u/2 each: past 64 roundings, z σ would not cover that.
  sum.variance +=
      variance_of(format) * roundings * max(roundings / 64, 1) * (square(span) + energy);
  // Below the smallest normal number the step is constant, and equal terms all err by the most.
  sum.systematic += roundings * format.u() * format.min_normal;
  return sum;
}

}  // namespace attncheck::softmax
