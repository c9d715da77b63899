// "Dot products: S and dP" of docs/error-model.md, and the named roundings that add to them.
#pragma once

#include "reference/softmax/bounds/inputs.hpp"

namespace attncheck::softmax {

inline constexpr double kTf32Roundoff = kTf32.u();

// A kernel may apply the scale before or after a rounding, so the worse of the two counts.
ATTNCHECK_HOST_DEVICE inline double either_scale(double scale) { return max(abs(scale), 1); }

// scale · a·b over d channels, in an fp32 accumulator. Each addition errs by at most step · ‖a‖‖b‖.
// Those that truncate all err towards 0, on a running sum that is half the result on average. Two
// more roundings apply the scale.
struct DotProduct {
  DotProduct() = default;
  ATTNCHECK_HOST_DEVICE DotProduct(double d, double scale, double step)
      : per_norms(square(step * scale) * d / 3),
        relative(d * step / 2 + 2 * kEpsilon),
        flushed(d * kFlush * either_scale(scale)) {}

  // The norms are squared.
  template <class T>
  ATTNCHECK_HOST_DEVICE Uncertain<T> operator()(T value, double a_norm2, T b_norm2) const {
    return {value, per_norms * a_norm2 * b_norm2, relative * abs(value) + flushed};
  }

  double per_norms;
  double relative;
  double flushed;
};

// `casts` is the sum of both operands' relative variances, and `energy` is scale² Σ (a b)². A cast
// operand is the same all along its line, so one channel's share of its error may follow the sign
// of what it is multiplied by.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> cast_operands(Uncertain<T> dot, T energy, double casts,
                                                 double d) {
  dot.variance += casts * energy;
  dot.systematic += sqrt(3 * casts / d * energy);
  return dot;
}

// Elements with the same digits, such as 1, -1 and 2, all get the same relative error when the
// scale is folded into them, and so does their part of the sum. `alike` is the share of such pairs.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> folded_alike(Uncertain<T> dot, double alike,
                                                const Format& work) {
  dot.systematic += alike * work.u() * abs(dot.value);
  return dot;
}

// The running sum is rounded after each of the d terms.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> half_sums(Uncertain<T> dot, T energy, double d,
                                             const Format& work) {
  dot.variance += variance_of(work) * d / 2 * (energy + square(dot.value));
  return dot;
}

// What casts and rounded running sums add to the dot products of two inputs.
struct OperandErrors {
  // The scale goes into only one of the two.
  ATTNCHECK_HOST_DEVICE OperandErrors(const InputFacts& a, const InputFacts& b, double d,
                                      const Numerics& numerics)
      : casts(a.cast_variance + b.cast_variance - (a.rescaled ? variance_of(numerics.work) : 0)),
        alike(a.rescaled ? max(a.alike, b.alike) : 0),
        d(d),
        rounds_sums(numerics.half_sums),
        work(numerics.work) {}

  [[nodiscard]] ATTNCHECK_HOST_DEVICE bool any() const { return casts > 0 || rounds_sums; }

  template <class T>
  ATTNCHECK_HOST_DEVICE Uncertain<T> operator()(Uncertain<T> dot, T energy) const {
    if (rounds_sums) dot = half_sums(dot, energy, d, work);
    if (alike > 0) dot = folded_alike(dot, alike, work);
    return cast_operands(dot, energy, casts, d);
  }

  double casts;
  double alike;
  double d;
  bool rounds_sums;
  Format work;
};

// Whether a dot product can overflow on its way. `norms` is the largest ‖a‖‖b‖, and `largest` the
// largest size of a result, which counts only where the profile stores it.
ATTNCHECK_HOST_DEVICE inline bool dots_overflow(double norms, double largest, double scale,
                                                const Numerics& numerics) {
  const double most = numerics.work.max;
  // With a scale of 0, a product that overflowed gives NaN.
  const double stored = scale == 0 ? norms : largest * either_scale(scale) / abs(scale);
  return 2 * either_scale(scale) * norms > kFp32Max ||
         (numerics.half_sums && either_scale(scale) * norms > most) ||
         (numerics.scores && stored > most);
}

// The rounding `scores`: before and after the scale.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> stored_scores(Uncertain<T> dot, double scale,
                                                 const Format& work) {
  const T size = max(abs(dot.value), either_scale(scale) * work.min_normal);
  dot.variance += 2 * variance_of(work) * square(size);
  return dot;
}

// Truncation shrinks each operand by a little under u on average, and errs like rounding around
// that. The shrinkage is bounded, so z σ covers it with a σ of half its size.
template <class T>
ATTNCHECK_HOST_DEVICE Uncertain<T> tf32_operands(Uncertain<T> dot) {
  dot.variance += square(kTf32Roundoff * dot.value);
  return dot;
}

// How far one element of Q moves when it becomes a multiple of `step`. docs/ggml.md derives it.
struct QuantisedElement {
  double error;       // the data fixes it, but for its sign at a tie
  double tie;         // half a step, where the multiple may be either neighbour
  double step_error;  // what storing the step in fp16 can add, all with one sign in a block
};

ATTNCHECK_HOST_DEVICE inline QuantisedElement q8_query(double x, double step, double scale) {
  constexpr double kTie = 8 * 127 * kEpsilon;  // how far fp32 can misjudge a multiple
  constexpr Format kStep = kFp16;
  const double folded = scale == 0 ? 1 : min(abs(scale), 1);
  const double relative = kStep.u() * max(kStep.min_normal / (folded * step), 1);
  const double off = std::round(x / step) - x / step;
  const bool tied = abs(off) > 0.5 - kTie;
  return {.error = tied ? 0 : step * off,
          .tie = tied ? step * (0.5 + kTie + relative) : 0,
          .step_error = min(relative, 1) * (x + step * off)};
}

}  // namespace attncheck::softmax
