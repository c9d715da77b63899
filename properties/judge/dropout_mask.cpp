// Tests of a dropout mask. docs/softmax.md derives the limits.
#include "properties/judge/dropout_mask.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "properties/judge/bound.hpp"
#include "properties/judge/locate.hpp"

namespace attncheck::inline properties {
namespace {

constexpr double kTests = 1000;          // more than any mask gets
constexpr double kRateStep = 1.0 / 256;  // FlashAttention compares one random byte with the rate
constexpr int64_t kMostPairs = 1 << 20;  // for one test

// Bernstein: how far a sum of n centred terms of that variance, each within ±1, can stray.
double limit(double n, double variance) {
  const double log_odds = std::log(2 * kTests / kFalseAlarmRate);
  return std::sqrt(2 * n * variance * log_odds) + 2 * log_odds / 3;
}

struct Count {
  double seen = 0;
  double kept = 0;
};

Count count(const Array& mask) {
  Count total;
  for (const double x : mask.values) {
    total.seen += !std::isnan(x);
    total.kept += x == 1;
  }
  return total;
}

struct Covariance {
  double mean;
  double pairs = 0;
  double sum = 0;

  void add(double x, double y) {
    if (std::isnan(x + y)) return;
    ++pairs;
    sum += (x - mean) * (y - mean);
  }
  [[nodiscard]] double variance() const { return mean * (1 - mean); }
  [[nodiscard]] bool is_chance() const {
    return !(std::abs(sum) > limit(pairs, variance() * variance()));
  }
};

// No element is in two pairs, so that the pairs are independent.
Covariance at_lag(const Array& mask, int axis, int64_t lag, double mean) {
  Index step{};
  step[axis] = lag;
  const int64_t distance = flatten(mask.shape, step);
  const int64_t length = distance / lag * mask.shape[axis];
  Covariance covariance{mean};
  for (int64_t start = 0; start < mask.size(); start += length) {
    const int64_t last = start + length - distance;
    for (int64_t first = start; first < last; first += 2 * distance) {
      for (int64_t i = first; i < std::min(first + distance, last); ++i) {
        if (covariance.pairs >= kMostPairs) return covariance;
        covariance.add(mask.values[i], mask.values[i + distance]);
      }
    }
  }
  return covariance;
}

}  // namespace

std::optional<Finding> judge_mask(const std::string& name, const std::string& axes,
                                  const Array& mask, double rate) {
  const auto finding = [&](std::string message) {
    return Finding{.symptom = Symptom::systematic, .tensor = name, .message = std::move(message)};
  };
  const auto [seen, kept] = count(mask);
  if (std::abs(kept - (1 - rate) * seen) >
      kRateStep * seen + limit(seen, rate * (1 - rate) + kRateStep)) {
    return finding(fmt::format("it drops {:.3g} of {} weights, where the rate is {}",
                               1 - kept / seen, seen, rate));
  }
  for (const int axis : {2, 0, 1, 3}) {
    for (int64_t lag = 1; lag < mask.shape[axis]; lag = lag < 8 ? lag + 1 : 2 * lag) {
      const Covariance covariance = at_lag(mask, axis, lag, kept / seen);
      if (covariance.is_chance()) continue;
      return finding(fmt::format("its dropout is not independent: {}s {} apart correlate by {:.2g}",
                                 axis_noun(axes[axis]), lag,
                                 covariance.sum / covariance.pairs / covariance.variance()));
    }
  }
  return std::nullopt;
}

bool are_related(const Array& a, const Array& b) {
  const auto [seen, kept] = count(a);
  Covariance covariance{kept / seen};
  for (int64_t i = 0; i < a.size(); ++i) covariance.add(a.values[i], b.values[i]);
  return !covariance.is_chance();
}

}  // namespace attncheck::inline properties
