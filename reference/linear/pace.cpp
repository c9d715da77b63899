// The precision of a scan, and how its errors fade and repeat from token to token.
#include "reference/linear/pace.hpp"

#include <algorithm>
#include <cmath>

namespace attncheck::linear {
namespace {

constexpr int64_t kLeastWindow = 64;  // of a cumulative gate

// The share of its variance that an error keeps at each step, beyond the decay. The covariance P of
// one column's error follows P ← Φ P Φᵀ + I, with Φ = diag(eᵍ) + b aᵀ.
Vector erasure(const Scan& s, const Pace& pace, Direction direction) {
  const int64_t tokens = pace.kept.rows();
  const int64_t d = s.k->value.cols();
  Vector retained = Vector::Ones(tokens);
  if (!s.a) return retained;
  Matrix covariance = Eigen::MatrixXd::Identity(d, d);
  for (int64_t step = 0; step < tokens; ++step) {
    const int64_t t = token_at(direction, step, tokens);
    const Vector decay = pace.decay(t, d);
    Vector a = s.a->value.row(t);
    Vector b = (s.b ? s.b : s.k)->value.row(t);
    if (s.is_delta()) a *= decay;
    if (direction == Direction::backward) a.swap(b);
    Vector p = covariance.matrix() * a.matrix();
    p = decay * p + (a * p).sum() / 2 * b;
    double before = 0;
    for (int64_t i = 0; i < d; ++i) {
      before += square(decay[i]) * covariance(i, i);
      covariance.row(i) =
          decay[i] * decay.transpose() * covariance.row(i) + (p[i] * b + b[i] * p).transpose();
      covariance(i, i) += 1;
    }
    const double after = before + 2 * (p * b).sum();
    if (after < before) retained[t] = std::max(after / before, 0.0);
  }
  return retained;
}

// (Σ of n equal errors, each decayed by D)² = Σ D² (1 + 2 c), where c counts the earlier ones.
Vector tie_weights(const std::vector<int64_t>& kinds, const Vector& slowest, Direction direction) {
  const int64_t tokens = slowest.size();
  Vector weights(tokens);
  Vector count = Vector::Zero(tokens);
  Vector since = Vector::Zero(tokens);
  double elapsed = 0;
  for (int64_t step = 0; step < tokens; ++step) {
    const int64_t t = token_at(direction, step, tokens);
    const int64_t kind = kinds[t];
    elapsed += std::log(std::clamp(slowest[t], 1e-30, 1.0));
    const double earlier = count[kind] > 0 ? count[kind] * std::exp(elapsed - since[kind]) : 0;
    weights[t] = 1 + 2 * earlier;
    count[kind] = earlier + 1;
    since[kind] = elapsed;
  }
  return weights;
}

}  // namespace

Precision precision_of(const Scan& s) {
  const Numerics& n = s.k->tape->numerics;
  const double d = s.k->value.cols();
  const double dv = s.v->value.cols();
  const bool rounds = s.tensor_cores && n.weights && n.work.digits < kFp32.digits;
  Precision p{.fp32 = square(n.step) * (d + dv + kLeastWindow) / 6,
              .underflow = kFlushVariance,
              .carry = square(kEpsilon),
              .drift = n.step * std::max(d, dv) / 2,
              .format = rounds ? n.work : kFp32};
  p.operand = p.fp32;
  if (rounds) {
    // A product of fp32 intermediates truncates them to tf32, by its u on average.
    const double extra = (int(n.scaled_query) + 2 * int(n.scores)) / 4.0;
    p.operand += variance_of(n.work) * (1 + extra) + square(kTf32.u());
    p.underflow += variance_of(n.work) * square(n.work.min_normal);
    p.drift += (n.tf32_operands ? 4 : 2) * kTf32.u();
  }
  if (n.polynomial_exp) p.carry += square(0x1p-13);
  if (n.half_sums || n.block_sums) {
    p.carry += variance_of(n.work) / (n.half_sums ? 1 : 16);
    p.operand += variance_of(n.work) * (n.half_sums ? std::max(d, dv) / 4 : 1);
    p.underflow += variance_of(n.work) * square(n.work.min_normal);
    p.format = n.work;
  }
  p.underflow *= std::max(1.0, square(s.scale));  // which may be applied last
  return p;
}

Pace pace_of(const Scan& s, const Precision& precision, Direction direction) {
  const Matrix& g = s.g->value;
  const int64_t tokens = g.rows();
  const int64_t window = std::max(s.chunk, kLeastWindow);
  Pace pace{.kept = g.unaryExpr([](double x) { return std::exp(x); }),
            .noise = Matrix(tokens, g.cols()),
            .recent = Vector::Ones(tokens)};
  const Vector retained = erasure(s, pace, direction);
  // A chunk erases none of its own errors, so each lives one chunk longer.
  pace.retained = 1 - (1 - retained) / (1 + double(s.chunk) * (1 - retained));
  const Vector slowest = pace.kept.rowwise().maxCoeff() * pace.retained.sqrt();
  pace.ties =
      tie_weights(direction == Direction::forward ? s.likeness->forward : s.likeness->backward,
                  slowest, direction);

  Vector cumulative = Vector::Zero(g.cols());
  for (int64_t t = 0; t < tokens; ++t) {
    cumulative += g.row(t).abs();
    if (t >= window) cumulative -= g.row(t - window).abs();
    // A decay is the difference of two rounded sums, whose errors a whole row of the state shares.
    pace.noise.row(t) = 2 * (kEpsilon * cumulative).square() + precision.carry * pace.ties[t];
  }

  // The error η of eᵍ and of the addition can have one sign at every step. Its worst case, η times
  // the memory m, is 3 σ.
  Vector memory = Vector::Zero(g.cols());
  double age = 0;
  for (int64_t step = 0; step < tokens; ++step) {
    const int64_t t = token_at(direction, step, tokens);
    const double left = std::sqrt(pace.retained[t]);
    for (int64_t i = 0; i < g.cols(); ++i) {
      const double eta = kEpsilon * (g(t, i) == 0 ? 1 : 4 + 2 * std::abs(g(t, i)));
      memory[i] = pace.kept(t, i) * left * (memory[i] + 1);
      pace.noise(t, i) += (square(eta / 3) + s.g->variance(t, i)) * (1 + 2 * memory[i]);
      pace.memory = std::max(pace.memory, memory[i]);
      pace.drift = std::max(pace.drift, eta * memory[i] / 2);
    }
    age = square(slowest[t]) * age + 1;
    if (s.a) pace.recent[t] = std::min(1.0, 2 * double(s.chunk) / age);
  }
  return pace;
}

}  // namespace attncheck::linear
