// The gradient of a scan's log gates. Its terms cancel, so its error follows them and not itself.
#include "reference/linear/scan/gate_gradient.hpp"

#include <algorithm>
#include <bit>

namespace attncheck::linear {
namespace {

// Most of a term's roundings are those of a score or of a written operand. dq and dk share them, so
// they cancel like the terms themselves. docs/linear-error-model.md counts those that are left.
constexpr double kUnshared = 1.0 / 3;

// Adds the variance of the terms' sum over a token's chunk. Of the chunk that starts there and the
// one that ends there, the larger sums count.
void add_chunk_variances(Matrix& near, const Estimate& terms, int64_t chunk) {
  const int64_t tokens = near.rows();
  const int64_t n = near.cols();
  // The sums of values, of squares and of variances before each token that a chunk can still reach.
  const uint64_t kept = std::bit_ceil(uint64_t(std::min(2 * chunk, tokens + 1)));
  Matrix ring(kept, 3 * n);
  const auto before = [&](int64_t t) { return row_of(ring, t & (kept - 1)); };
  ring.row(0) = 0;
  for (int64_t t = 0, summed = 0; t < tokens; ++t) {
    for (; summed < std::min(t + chunk, tokens); ++summed) {
      const double* value = row_of(terms.value, summed);
      const double* variance = row_of(terms.variance, summed);
      const double* from = before(summed);
      double* to = before(summed + 1);
#pragma omp simd
      for (int64_t i = 0; i < n; ++i) {
        to[i] = from[i] + value[i];
        to[n + i] = from[n + i] + square(value[i]);
        to[2 * n + i] = from[2 * n + i] + variance[i];
      }
    }
    const auto larger_sum = [first = before(std::max<int64_t>(t - chunk + 1, 0)), own = before(t),
                             next = before(t + 1), end = before(summed)](int64_t i) {
      return larger(std::abs(end[i] - own[i]), std::abs(next[i] - first[i]));
    };
    double* out = row_of(near, t);
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) {
      const double variance = larger_sum(2 * n + i);
      const double alike = summed_variance(1, 1, larger_sum(i), larger_sum(n + i));
      out[i] += variance * (alike < double(chunk) ? alike : double(chunk));
    }
  }
}

double repeats(const std::vector<int64_t>& kinds) {
  return kinds.empty() ? 1 : double(kinds.size()) / double(std::ranges::max(kinds) + 1);
}

}  // namespace

GateGradient::GateGradient(const Scan& s, const Precision& precision)
    : s_(s),
      precision_(precision),
      steps_(zeros(s.g->value.rows(), s.g->value.cols())),
      near_(zeros(steps_.rows(), steps_.cols())),
      far_(Vector::Zero(steps_.cols())) {}

void GateGradient::add(const Estimate& x, const Estimate& dx, double sign, bool before) {
  const int64_t tokens = steps_.rows();
  // An error of x itself is in every term alike, and cancels with them.
  const Estimate terms = reshaped(product_with_value(x, dx), tokens, steps_.cols());
  s_.g->tape->check_range(terms, kFp32);
  const int64_t shift = before ? 1 : 0;
  for_blocks(tokens - shift, steps_.cols(), [&](Range block) {
    flat(steps_, block) += sign * flat(terms.value, {block.begin + shift, block.end + shift});
  });
  for (int64_t t = 0; t < tokens; ++t) far_ += flat(terms.variance, {t, t + 1});
  if (s_.chunk > 1) add_chunk_variances(near_, terms, s_.chunk);
}

Estimate GateGradient::finish(const Vector& last, const Pace& pace, const Energies& forward,
                              const Energies& backward, double alike) {
  const int64_t tokens = steps_.rows();
  const int64_t columns = steps_.cols();
  const bool by_head = columns == 1;
  Estimate dg{.value = std::move(steps_), .variance = std::move(near_)};
  Vector running = by_head ? Vector::Constant(1, last.sum()) : last;
  Vector energies = Vector::Zero(columns);
  for (int64_t t = tokens - 1; t >= 0; --t) {
    double* value = row_of(dg.value, t);
    double* sum = running.data();
    double* energy = energies.data();
#pragma omp simd
    for (int64_t i = 0; i < columns; ++i) {
      value[i] = sum[i] += value[i];
      energy[i] += square(value[i]);
    }
  }

  // A recurrent kernel sums over the whole sequence, but only fp32's share of the terms' errors.
  const double operand = precision_.operand;
  const double fp32 = std::min(1.0, (precision_.fp32 + square(kEpsilon * pace.memory)) / operand);
  const double periodic = 1 + repeats(s_.likeness->backward) / 64;
  const Vector far = periodic * (fp32 * far_ + square(kEpsilon) * energies);

  // Between chunks, dg is Σ S dS of the two stored states.
  const double saved = s_.saved ? variance_of(*s_.saved) : 0;
  const double underflow =
      precision_.underflow + (s_.saved ? saved * square(s_.saved->min_normal) : 0);
  const double dv = s_.v->value.cols();
  for_rows(tokens, forward.value2.cols(), [&](int64_t t) {
    // The variance and the energy of its terms.
    const auto terms = [=, s2 = row_of(forward.value2, t), w = row_of(forward.variance, t),
                        ds2 = row_of(backward.value2, t),
                        dw = row_of(backward.variance, t)](auto at) {
      return std::array{((2 * operand + saved) * at(s2) + alike * at(w) + underflow) * at(ds2) +
                            (at(s2) + at(w)) * (alike * at(dw) + underflow),
                        at(s2) * at(ds2)};
    };
    const auto set = [=, kept = row_of(pace.decays->kept, t), noise = row_of(pace.noise, t),
                      value = row_of(dg.value, t), variance = row_of(dg.variance, t),
                      whole = far.data()](int64_t i, const std::array<double, 2>& sums) {
      const auto [own, energy] = sums;
      const double between =
          dv * (square(kept[i]) * (own + alike * noise[i] * energy) + kFlushVariance * energy);
      variance[i] = kUnshared * variance[i] + between + operand * square(value[i]) + whole[i];
    };
    if (by_head) return set(0, sums_along<2>(forward.value2.cols(), terms));
#pragma GCC ivdep
    for (int64_t i = 0; i < columns; ++i) set(i, terms([i](const double* row) { return row[i]; }));
  });

  const double whole = fp32 * double(tokens);
  dg.run =
      std::max<double>(s_.chunk, pace.memory) + double(tokens) * whole / (whole + double(s_.chunk));
  return dg;
}

}  // namespace attncheck::linear
