// Softcap, ALiBi and biases, with their errors. docs/error-model.md derives them.
#include "reference/softmax/scores.hpp"

#include <algorithm>

namespace attncheck {
namespace {

constexpr double kU = kFp32.u();
constexpr double kTanhError = 0x1p-21;             // absolute: of 1 − 2 / (exp(2x) + 1)
constexpr double kApproximateTanhError = 0x1p-11;  // relative: of tanh.approx

// The variance that storing x in the working format adds, where the profile stores scores.
double stored(double x, const Numerics& numerics) {
  const Format& work = numerics.work;
  return numerics.scores ? variance_of(work) * square(std::max(std::abs(x), work.min_normal)) : 0;
}

}  // namespace

Capped cap(const Scalar& s, const Scoring& scoring) {
  const Numerics& numerics = scoring.numerics;
  const double c = scoring.softcap;
  const double t = std::tanh(s.value / c);
  const double steepest = 1 - square(std::tanh(std::max(0.0, std::abs(s.value) - reach(s)) / c));
  const bool approximate = numerics.approximate_tanh && numerics.work.digits < kFp32.digits;
  const Scalar tanh{.value = t,
                    .variance = square(steepest / c) * s.variance + 3 * stored(t, numerics) +
                                (approximate ? square(kApproximateTanhError * t) / 3 : 0),
                    .bias = steepest / c * s.bias + kTanhError + 4 * kU * std::abs(t)};
  const double twice = 2 * (std::abs(t) + reach(tanh));
  return {.score = {.value = c * t, .variance = c * c * tanh.variance, .bias = c * tanh.bias},
          .slope = {.value = 1 - t * t,
                    .variance = square(twice) * tanh.variance,
                    .bias = twice * tanh.bias + 2 * kU}};
}

Scalar add_biases(Scalar s, const Query& query, int64_t key, const Scoring& scoring) {
  const auto add = [&](double term, double size) {
    s.bias += 2 * kU * (std::abs(s.value) + std::abs(size));
    s.value += term;
    s.variance += stored(s.value, scoring.numerics);
  };
  if (query.slope != 0) {
    // Under a causal mask FlashAttention adds slope · key, and leaves out the rest, which a row
    // shares.
    const double term = -query.slope * double(std::abs(query.position - key));
    add(term, query.slope * double(std::abs(query.position) + key));
    s.variance += stored(term, scoring.numerics);
  }
  if (query.bias != nullptr) {
    add(query.bias[key], query.bias[key]);
    s.variance += scoring.bias_variance * square(query.bias[key]);
  }
  return s;
}

Scalar sink_score(const Query& query, const Scoring& scoring) {
  if (std::isinf(query.sink)) return {.value = query.sink};
  return {.value = query.sink, .variance = scoring.sink_variance * square(query.sink)};
}

Scalar product(const Scalar& a, const Scalar& b) {
  const double most = std::abs(b.value) + reach(b);
  return {.value = a.value * b.value,
          .variance = a.variance * square(most) + b.variance * square(a.value),
          .bias = a.bias * most + b.bias * std::abs(a.value)};
}

}  // namespace attncheck
