// Tests over many elements. docs/error-model.md derives the limits.
#include "properties/judge/statistics.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace attncheck::inline properties {
namespace {

// A row in which repeatable roundings hold more of the variance is left to the element test.
constexpr double kMaxCoherence = 0.5;

// Sums over elements, each in units of its σ: e is the error, b its systematic bound and w the
// value.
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

// The sums of each channel, term by term, so that the loop along a row runs on vectors.
class Channels {
 public:
  explicit Channels(int64_t width) : width_(width), sums_(kTerms * width) {}

  // Returns the sums over the row. Its elements are new draws only in the `first` row of a slice.
  [[gnu::flatten]] Moments add_row(const Comparison& x, int64_t start, double repeatable,
                                   bool first) {
    const int64_t width = width_;
    const Rule rule = x.rule;
    const double* got = &x.got.values[start];
    const double* want = &x.expected.value.values[start];
    const double* sigma = &x.expected.sigma.values[start];
    const double* systematic = &x.expected.systematic.values[start];
    const double draws = first ? 1 : 0;
    double* sums = sums_.data();
    double count = 0;
    double excess2 = 0;
    double es = 0;
    double bs = 0;
    double ew = 0;
    double bw = 0;
    double ws = 0;
    double w2 = 0;
#pragma omp simd reduction(+ : count, excess2, es, bs, ew, bw, ws, w2)
    for (int64_t i = 0; i < width; ++i) {
      const double last = rule.last_rounding(want[i], rule.tolerance(sigma[i], systematic[i]));
      const double per_sigma = 1 / std::sqrt(sigma[i] * sigma[i] + last * last * (1.0 / 3));
      const double error = (got[i] - want[i]) * per_sigma;
      const bool counts = std::isfinite(error + systematic[i] * per_sigma + want[i] * per_sigma);
      const double one = counts ? 1 : 0;
      const double e = counts ? error : 0;
      const double b = counts ? systematic[i] * per_sigma : 0;
      const double w = counts ? want[i] * per_sigma : 0;
      const double excess = std::abs(e) > b ? std::abs(e) - b : 0;
      const auto add = [=](int term, double value) {
        sums[term * width + i] += value;
        return value;
      };
      count += add(0, one);
      excess2 += add(1, excess * excess);
      es += add(2, e);
      bs += add(3, b);
      ew += add(4, e * w);
      bw += add(5, b * std::abs(w));
      ws += add(6, std::abs(w));
      w2 += add(7, w * w);
      add(8, one * repeatable);
      add(9, one * draws);
    }
    return {count, excess2, es, bs, ew, bw, ws, w2, count * repeatable};
  }

  [[nodiscard]] Moments at(int64_t channel) const {
    std::array<double, kTerms> terms{};
    for (int64_t term = 0; term < kTerms; ++term) terms[term] = sums_[term * width_ + channel];
    return std::bit_cast<Moments>(terms);
  }

 private:
  static constexpr int64_t kTerms = sizeof(Moments) / sizeof(double);

  int64_t width_;
  std::vector<double> sums_;  // [term, in the order of Moments][channel]
};

// Rows that agree in their first two values, to bf16's precision, may have the same errors.
uint64_t fingerprint(const double* row, int64_t width) {
  const auto top = [](double x) { return std::bit_cast<uint64_t>(x) >> 45; };
  return top(row[0]) << 32 | top(row[std::min<int64_t>(1, width - 1)]);
}

// The rows that are not too coherent, and the first of their kind. A std::unordered_set would take
// as long as all the sums.
std::vector<bool> independent_rows(const Expected& expected) {
  constexpr uint64_t kFree = UINT64_MAX;  // no fingerprint
  const int64_t width = expected.value.shape[3];
  std::vector<bool> chosen(expected.value.rows());
  const int bits = int(std::bit_width(chosen.size())) + 1;
  std::vector<uint64_t> seen(size_t{1} << bits, kFree);
  for (int64_t row = 0; row < std::ssize(chosen); ++row) {
    if (!(expected.coherence[row] < kMaxCoherence)) continue;
    const uint64_t own = fingerprint(&expected.value.values[row * width], width);
    size_t slot = own * 0x9e3779b97f4a7c15 >> (64 - bits);  // 2^64 over the golden ratio
    while (seen[slot] != kFree && seen[slot] != own) slot = (slot + 1) & (seen.size() - 1);
    chosen[row] = std::exchange(seen[slot], own) == kFree;
  }
  return chosen;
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
  const std::vector<bool> independent = independent_rows(x.expected);
  Channels channels(width);
  for (int64_t row = 0; row < x.got.rows(); ++row) {
    if (!independent[row]) continue;
    const double coherence = x.expected.coherence[row];
    const Index at = unflatten(shape, row * width);
    int64_t& earlier = slice_rows[at[0] * shape[2] + at[2]];
    const double repeatable = std::sqrt(3 * coherence);  // a rounding errs by at most √3 of its σ
    const Moments sum = channels.add_row(x, row * width, repeatable, earlier == 0);
    if (sum.count == 0) continue;  // what overflowed is no draw
    (along[1][at[1]] += sum).units += 1;
    for (Moments* group : {&whole, &along[0][at[0]], &along[2][at[2]]}) {
      (*group += sum).units += earlier < width;
    }
    ++earlier;
  }
  for (int64_t i = 0; i < width; ++i) along[3][i] = channels.at(i);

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

}  // namespace attncheck::inline properties
