// The pass rule for one element. docs/error-model.md derives it.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "reference/operator.hpp"

namespace attncheck::inline properties {

// The chance that any one test of a right kernel fails is below this.
inline constexpr double kFalseAlarmRate = 1e-8;

// A sum of independent roundings is sub-Gaussian: it passes z σ with a chance of 2 exp(−z²/2).
inline double threshold(int64_t count) {
  return std::sqrt(2 * std::log(2 * double(std::max<int64_t>(count, 1)) / kFalseAlarmRate));
}

// The arithmetic of the rule. A loop over a copy of it has no branch, and runs on vectors.
struct Rule {
  double z;
  Format own;
  Format through;
  double through_limit;  // on its spacing: 0 where there is no such format, else infinite

  [[nodiscard]] double tolerance(double sigma, double systematic) const {
    const double sum = z * sigma + systematic;
    return std::isnan(sum) ? INFINITY : sum;
  }

  [[nodiscard]] double last_rounding(double want, double tolerance) const {
    const double size = std::abs(want) + tolerance;
    return (own.ulp(size) + std::min(through.ulp(size), through_limit)) / 2;
  }

  // Of finite numbers.
  [[nodiscard]] double share(double value, double want, double tolerance) const {
    const double excess = std::abs(value - want) - last_rounding(want, tolerance);
    return excess > 0 ? excess / tolerance : 0;
  }

  [[nodiscard]] double range() const { return std::min(own.max, through.max); }
};

// One tensor of a kernel beside what the reference expects of it.
struct Comparison {
  std::string name;
  std::string axes;
  const Array& got;
  const Expected& expected;
  DType dtype;
  std::optional<Format> through;  // a format that it may have had before its own
  std::optional<double> empty;    // what stands for an LSE of −∞; unset: either infinity
  bool is_lse = false;
  bool in_place = false;  // the kernel writes it over an input, such as a pool of states
  Rule rule{threshold(got.size()), info(dtype).format, through.value_or(kFp32),
            through ? INFINITY : 0};

  [[nodiscard]] bool is_checked(int64_t i) const {
    return !std::isinf(expected.systematic.values[i]);
  }

  // The bound before the last rounding.
  [[nodiscard]] double tolerance(int64_t i) const {
    return rule.tolerance(expected.sigma.values[i], expected.systematic.values[i]);
  }

  // The most that the last rounding can add.
  [[nodiscard]] double last_rounding(int64_t i) const {
    return rule.last_rounding(expected.value.values[i], tolerance(i));
  }

  [[nodiscard]] bool may_overflow(int64_t i) const {
    const double want = std::abs(expected.value.values[i]);
    return expected.may_overflow ||
           (std::isfinite(want) && is_checked(i) && want + tolerance(i) > rule.range());
  }

  // What an update in place leaves alone, or only copies, gets no rounding at all.
  [[nodiscard]] bool is_exact(int64_t i) const {
    const double want = expected.value.values[i];
    return in_place && tolerance(i) == 0 && rule.own.round(want) == want;
  }

  // How much of the bound a value would use: above 1 fails.
  [[nodiscard]] double share(int64_t i, double value) const {
    const double want = expected.value.values[i];
    if (is_unwritten(want)) return 0;  // undefined, as the output of a padding sequence is
    if (is_exact(i)) return value == want ? 0 : INFINITY;
    if (is_unwritten(value)) return INFINITY;
    if (!std::isfinite(value) && may_overflow(i)) return 0;
    // An unchecked LSE may be that of an empty row.
    if (!is_checked(i)) return std::isfinite(value) || (std::isinf(value) && is_lse) ? 0 : INFINITY;
    if (std::isinf(want)) return (empty ? value == *empty : std::isinf(value)) ? 0 : INFINITY;
    return std::isfinite(value) ? rule.share(value, want, tolerance(i)) : INFINITY;
  }

  [[nodiscard]] double share(int64_t i) const { return share(i, got.values[i]); }
};

}  // namespace attncheck::inline properties
