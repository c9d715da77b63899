// The pass rule for one element. docs/error-model.md derives it.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "reference/operator.hpp"

namespace attncheck {

// The chance that any one test of a right kernel fails is below this.
inline constexpr double kFalseAlarmRate = 1e-8;

// A sum of independent roundings is sub-Gaussian: it passes z σ with a chance of 2 exp(−z²/2).
inline double threshold(int64_t count) {
  return std::sqrt(2 * std::log(2 * double(std::max<int64_t>(count, 1)) / kFalseAlarmRate));
}

// One tensor of a kernel beside what the reference expects of it.
struct Comparison {
  std::string name;
  std::string axes;
  const Array& got;
  const Expected& expected;
  DType dtype;
  std::optional<Format> through;  // a format that it may have had before its own
  std::optional<double> empty;    // what stands for an LSE of −∞; unset: either infinity
  double z = threshold(got.size());

  [[nodiscard]] bool is_checked(int64_t i) const { return !std::isinf(expected.bias.values[i]); }

  // The bound before the last rounding.
  [[nodiscard]] double tolerance(int64_t i) const {
    const double sum = z * expected.sigma.values[i] + expected.bias.values[i];
    return std::isnan(sum) ? INFINITY : sum;
  }

  // The most that the last rounding can add.
  [[nodiscard]] double last_rounding(int64_t i) const {
    const double size = std::abs(expected.value.values[i]) + tolerance(i);
    return (info(dtype).format.ulp(size) + (through ? through->ulp(size) : 0)) / 2;
  }

  [[nodiscard]] bool may_overflow(int64_t i) const {
    const double max = std::min(info(dtype).format.max, through.value_or(kFp32).max);
    const double want = std::abs(expected.value.values[i]);
    return expected.may_overflow ||
           (std::isfinite(want) && is_checked(i) && want + tolerance(i) > max);
  }

  // How much of the bound a value would use: above 1 fails.
  [[nodiscard]] double share(int64_t i, double value) const {
    const double want = expected.value.values[i];
    if (is_unwritten(value)) return INFINITY;
    if (!std::isfinite(value) && may_overflow(i)) return 0;
    // An unchecked LSE may be that of an empty row.
    if (!is_checked(i))
      return std::isfinite(value) || (std::isinf(value) && axes.size() < 4) ? 0 : INFINITY;
    if (std::isinf(want)) return (empty ? value == *empty : std::isinf(value)) ? 0 : INFINITY;
    if (!std::isfinite(value)) return INFINITY;
    const double excess = std::abs(value - want) - last_rounding(i);
    return excess > 0 ? excess / tolerance(i) : 0;
  }

  [[nodiscard]] double share(int64_t i) const { return share(i, got.values[i]); }
};

}  // namespace attncheck
