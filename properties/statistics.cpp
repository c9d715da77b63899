// Tests over many elements. docs/error-model.md derives the limits.
#include "properties/statistics.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <memory_resource>
#include <unordered_set>

namespace attncheck {
namespace {

// A row in which repeatable roundings hold more of the variance is left to the element test.
constexpr double kMaxCoherence = 0.5;

// Sums over elements, each in units of its σ: e is the error, b its bias bound and w the value.
struct Moments {
  double count = 0;
  double excess2 = 0;  // Σ max(0, |e| − b)²
  double e = 0;
  double b = 0;
  double ew = 0;
  double bw = 0;  // Σ b |w|
  double w = 0;   // Σ |w|
  double w2 = 0;
  double repeatable = 0;  // Σ of how far an element's error may be from averaging out
  double units = 0;       // how many independent draws the elements are worth

  Moments& operator+=(const Moments& other) {
    count += other.count;
    excess2 += other.excess2;
    e += other.e;
    b += other.b;
    ew += other.ew;
    bw += other.bw;
    w += other.w;
    w2 += other.w2;
    repeatable += other.repeatable;
    return *this;
  }
};

// One row in units of σ.
struct Row {
  std::vector<double> e;
  std::vector<double> b;
  std::vector<double> w;

  // The square roots and divisions, apart from the sums, so that they run on vectors.
  [[gnu::flatten]] void read(const Comparison& x, int64_t start) {
    const int64_t width = std::ssize(e);
    const Rule rule = x.rule;
    const double* got = &x.got.values[start];
    const double* want = &x.expected.value.values[start];
    const double* sigma = &x.expected.sigma.values[start];
    const double* bias = &x.expected.bias.values[start];
    double* errors = e.data();
    double* biases = b.data();
    double* wants = w.data();
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      const double last = rule.last_rounding(want[i], rule.tolerance(sigma[i], bias[i]));
      const double per_sigma = 1 / std::sqrt(sigma[i] * sigma[i] + last * last / 3);
      errors[i] = (got[i] - want[i]) * per_sigma;
      biases[i] = bias[i] * per_sigma;
      wants[i] = want[i] * per_sigma;
    }
  }
};

Moments moments_of(double e, double b, double w, double repeatable) {
  if (!std::isfinite(e + b + w)) return {};
  const double excess = std::max(0.0, std::abs(e) - b);
  return {1, excess * excess, e, b, e * w, b * std::abs(w), std::abs(w), w * w, repeatable};
}

// Rows that agree in their first two values, to bf16's precision, may have the same errors.
uint64_t fingerprint(const double* row, int64_t width) {
  const auto top = [](double x) { return std::bit_cast<uint64_t>(x) >> 45; };
  return top(row[0]) << 32 | top(row[std::min<int64_t>(1, width - 1)]);
}

void test_group(const Moments& m, double z, char axis, int64_t index, Drift& largest) {
  if (m.count == 0 || m.units == 0) return;
  const auto offer = [&](double seen, double limit, auto describe) {
    if (!(seen / limit > largest.share)) return;
    largest.share = seen / limit;
    if (largest.share <= 1) return;
    largest.message = fmt::format("every element is within its bound, but {}, {:.3g}x the limit",
                                  describe(), largest.share);
    largest.where = axis == 0 ? "" : fmt::format("at {}={}", axis, index);
  };
  const double allowed = m.repeatable / m.count;
  const double chance = z / std::sqrt(m.units);
  const double rms = std::sqrt(m.excess2 / m.count);
  offer(rms, 1 + allowed + chance, [&] { return fmt::format("their RMS error is {:.3g} σ", rms); });
  offer((std::abs(m.e) - m.b) / m.count, allowed + chance,
        [&] { return fmt::format("their mean error is {:+.3g} σ", m.e / m.count); });
  // Uneven weights leave fewer effective draws.
  offer((std::abs(m.ew) - m.bw) / m.w, allowed + chance * std::sqrt(m.count * m.w2) / m.w, [&] {
    return fmt::format("together they are {:.2g}% too {}", 100 * std::abs(m.ew) / m.w2,
                       m.ew > 0 ? "large" : "small");
  });
}

}  // namespace

Drift largest_drift(const Comparison& x) {
  const Index& shape = x.got.shape;
  const int64_t width = shape[3];
  if (x.got.size() == 0) return {};
  Moments whole;
  std::array<std::vector<Moments>, 4> along;
  for (int axis = 0; axis < 4; ++axis) along[axis].resize(shape[axis]);

  // Errors within a row may be fully correlated, and so may those of one channel within a head of
  // one sequence: such a slice is worth as many draws as it has rows or channels, whichever is
  // less.
  std::vector<int64_t> slice_rows(shape[0] * shape[2]);
  std::pmr::monotonic_buffer_resource nodes;
  std::pmr::unordered_set<uint64_t> seen(x.got.rows(), &nodes);
  const std::vector<double> zeros(width);
  Row scaled{zeros, zeros, zeros};
  for (int64_t row = 0; row < x.got.rows(); ++row) {
    const double coherence = x.expected.coherence[row];
    if (!(coherence < kMaxCoherence)) continue;
    if (!seen.insert(fingerprint(&x.expected.value.values[row * width], width)).second) continue;
    const Index at = unflatten(shape, row * width);
    int64_t& earlier = slice_rows[at[0] * shape[2] + at[2]];
    const double repeatable = std::sqrt(3 * coherence);  // a rounding errs by at most √3 of its σ
    scaled.read(x, row * width);
    Moments sum;
    for (int64_t channel = 0; channel < width; ++channel) {
      const Moments m =
          moments_of(scaled.e[channel], scaled.b[channel], scaled.w[channel], repeatable);
      sum += m;
      (along[3][channel] += m).units += earlier == 0 ? m.count : 0;
    }
    if (sum.count == 0) continue;  // what overflowed is no draw
    (along[1][at[1]] += sum).units += 1;
    for (Moments* group : {&whole, &along[0][at[0]], &along[2][at[2]]}) {
      (*group += sum).units += earlier < width;
    }
    ++earlier;
  }

  const double z = threshold(3 * (1 + shape[0] + shape[1] + shape[2] + shape[3]));
  Drift largest;
  test_group(whole, z, 0, 0, largest);
  if (largest.share > 1) return largest;
  for (size_t axis = 0; axis < x.axes.size(); ++axis) {
    for (int64_t i = 0; i < shape[axis]; ++i)
      test_group(along[axis][i], z, x.axes[axis], i, largest);
  }
  return largest;
}

}  // namespace attncheck
