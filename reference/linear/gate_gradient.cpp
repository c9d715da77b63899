// The gradient of a scan's log gates. Its terms cancel, so its error follows them and not itself.
#include "reference/linear/gate_gradient.hpp"

#include <algorithm>

namespace attncheck::linear {
namespace {

// Most of a term's roundings are those of a score or of a written operand. dq and dk share them, so
// they cancel like the terms themselves. docs/linear-error-model.md counts those that are left.
constexpr double kUnshared = 1.0 / 3;

// For each token, the larger sum of the chunk that starts there and the one that ends there.
Matrix chunk_sums(const Matrix& x, int64_t chunk) {
  const int64_t tokens = x.rows();
  Matrix running = Matrix::Zero(tokens + 1, x.cols());
  for (int64_t t = 0; t < tokens; ++t) running.row(t + 1) = running.row(t) + x.row(t);
  Matrix sums(tokens, x.cols());
  for (int64_t t = 0; t < tokens; ++t) {
    const int64_t first = std::max<int64_t>(t - chunk + 1, 0);
    sums.row(t) = (running.row(std::min(t + chunk, tokens)) - running.row(t))
                      .abs()
                      .max((running.row(t + 1) - running.row(first)).abs());
  }
  return sums;
}

double repeats(const std::vector<int64_t>& kinds) {
  return kinds.empty() ? 1 : double(kinds.size()) / double(std::ranges::max(kinds) + 1);
}

}  // namespace

GateGradient::GateGradient(const Scan& s, const Precision& precision)
    : s_(s),
      precision_(precision),
      steps_(Matrix::Zero(s.g->value.rows(), s.g->value.cols())),
      near_(steps_),
      far_(Vector::Zero(steps_.cols())) {}

void GateGradient::add(const Estimate& x, const Estimate& dx, double sign, bool before) {
  const int64_t tokens = steps_.rows();
  // An error of x itself is in every term alike, and cancels with them.
  Estimate factor = exact(x.value);
  factor.aligned = x.aligned;
  const Estimate terms = reshaped(product(factor, dx), tokens, steps_.cols());
  s_.g->tape->check_range(terms, kFp32);
  const int64_t count = std::max<int64_t>(tokens - int(before), 0);
  steps_.topRows(count) += sign * terms.value.bottomRows(count);
  far_ += terms.variance.colwise().sum().transpose();
  if (s_.chunk == 1) return;
  const Matrix total = chunk_sums(terms.value, s_.chunk);
  const Matrix energy = chunk_sums(terms.value.square(), s_.chunk);
  const Matrix variance = chunk_sums(terms.variance, s_.chunk);
  for (int64_t i = 0; i < near_.size(); ++i) {
    near_(i) += std::min(summed_variance(variance(i), 1, total(i), energy(i)),
                         double(s_.chunk) * variance(i));
  }
}

Estimate GateGradient::finish(const Vector& last, const Pace& pace, const Energies& forward,
                              const Energies& backward, double alike) {
  const int64_t tokens = steps_.rows();
  const bool by_head = steps_.cols() == 1;
  Estimate dg{.value = std::move(steps_)};
  if (tokens > 0) {
    dg.value.row(tokens - 1) += by_head ? Vector::Constant(1, last.sum()) : last;
  }
  for (int64_t t = tokens - 2; t >= 0; --t) dg.value.row(t) += dg.value.row(t + 1);

  // Between chunks, dg is Σ S dS of the two stored states.
  const double saved = s_.saved ? variance_of(*s_.saved) : 0;
  const double underflow =
      precision_.underflow + (s_.saved ? saved * square(s_.saved->min_normal) : 0);
  Matrix between =
      ((2 * precision_.operand + saved) * forward.value2 + alike * forward.variance + underflow) *
          backward.value2 +
      (forward.value2 + forward.variance) * (alike * backward.variance + underflow);
  Matrix energy = forward.value2 * backward.value2;
  if (by_head) {
    between = between.rowwise().sum().eval();
    energy = energy.rowwise().sum().eval();
  }
  between =
      double(s_.v->value.cols()) *
      (pace.kept.square() * (between + alike * pace.noise * energy) + kFlushVariance * energy);

  // A recurrent kernel sums over the whole sequence, but only fp32's share of the terms' errors.
  const double fp32 =
      std::min(1.0, (precision_.fp32 + square(kEpsilon * pace.memory)) / precision_.operand);
  const double periodic = 1 + repeats(s_.likeness->backward) / 64;
  const Vector far =
      periodic * (fp32 * far_ + square(kEpsilon) * dg.value.square().colwise().sum().transpose());
  dg.variance = (kUnshared * near_ + between + precision_.operand * dg.value.square()).rowwise() +
                far.transpose();

  const double whole = fp32 * double(tokens);
  dg.run =
      std::max<double>(s_.chunk, pace.memory) + double(tokens) * whole / (whole + double(s_.chunk));
  return dg;
}

}  // namespace attncheck::linear
