// Works out a scan's precision, and the factors κ, λ and n of each token.
#include "reference/linear/scan/error_growth.hpp"

#include <algorithm>
#include <cmath>

#include "reference/linear/bounds/state.hpp"

namespace attncheck::linear {
namespace {

// Any kernel may sum the log gates or terms of this many tokens, whatever the scan's `chunk`.
constexpr int64_t kShortestChunk = 64;

// λ, the share of its variance that an error keeps at each step, beyond the decay. The covariance P
// of one column's error follows P ← Φ (P + I) Φᵀ, with Φ = diag(eᵍ) + b aᵀ.
Vector retained_shares(const Scan& s, const ErrorGrowth& growth) {
  Vector retained = Vector::Ones(growth.tokens());
  if (!s.a) return retained;
  const int64_t d = s.k->value.cols();
  Matrix covariance = Matrix::Zero(d, d);
  Vector decay(d), a(d), b(d), p(d);
  for (int64_t step = 0; step < growth.tokens(); ++step) {
    const int64_t t = growth.token_at(step);
    decay = growth.decays->at(t, d);
    a = s.a->value.row(t);
    b = (s.b ? s.b : s.k)->value.row(t);
    if (s.is_delta()) a *= decay;
    if (growth.direction == Direction::backward) a.swap(b);
    covariance.matrix().diagonal().array() += 1;
    const double decayed = covariance.matrix().diagonal().dot(decay.square().matrix());
    // Φ P Φᵀ = diag(eᵍ) P diag(eᵍ) + p bᵀ + b pᵀ, with p = eᵍ P a + (aᵀP a / 2) b.
    p.matrix().noalias() = a.matrix() * covariance.matrix().transpose();
    p = decay * p + (a * p).sum() / 2 * b;
    for (int64_t i = 0; i < d; ++i) {
      covariance.row(i) = decay[i] * decay * covariance.row(i) + p[i] * b + b[i] * p;
    }
    const double change = 2 * (p * b).sum();  // of the trace
    if (change >= 0) continue;
    const double share = decayed > 0 ? std::max(1 + change / decayed, 0.0) : 0;
    retained[t] = retained_in_chunks(share, double(s.chunk));
  }
  return retained;
}

// (Σ of n equal errors, each decayed by D)² = Σ D² (1 + 2 c), where c counts the earlier ones.
Vector repeat_weights(const TokenIds& ids, const Vector& slowest, const ErrorGrowth& growth) {
  const int64_t tokens = slowest.size();
  Vector weights = Vector::Ones(tokens);
  if (tokens == 0 || ids.back() == tokens - 1) return weights;  // all differ
  Vector count = Vector::Zero(tokens);
  Vector since = Vector::Zero(tokens);
  double elapsed = 0;
  for (int64_t step = 0; step < tokens; ++step) {
    const int64_t t = growth.token_at(step);
    const int64_t id = ids[t];
    elapsed += std::log(std::clamp(slowest[t], 1e-30, 1.0));
    const double earlier = count[id] > 0 ? count[id] * std::exp(elapsed - since[id]) : 0;
    weights[t] = 1 + 2 * earlier;
    count[id] = earlier + 1;
    since[id] = elapsed;
  }
  return weights;
}

void set_cumulative_noise(const Scan& s, const Precision& precision, ErrorGrowth& growth) {
  const Matrix& g = s.g->value;
  const int64_t span = std::max(s.chunk, kShortestChunk);
  Vector cumulative = Vector::Zero(g.cols());
  for (int64_t t = 0; t < g.rows(); ++t) {
    cumulative += g.row(t).abs();
    if (t >= span) cumulative -= g.row(t - span).abs();
    const double own = precision.per_token * growth.repeats[t];
    growth.noise.row(t) =
        cumulative.unaryExpr([=](double x) { return cumulative_gate_noise(x) + own; });
  }
}

void add_remembered_noise(const Estimate& g, ErrorGrowth& growth) {
  const int64_t channels = g.value.cols();
  Vector memory = Vector::Zero(channels);
  Vector longest = memory;
  Vector systematic = memory;
  for (int64_t step = 0; step < growth.tokens(); ++step) {
    const int64_t t = growth.token_at(step);
    const double left = std::sqrt(growth.retained[t]);
#pragma omp simd
    for (int64_t i = 0; i < channels; ++i) {
      const int64_t at = t * channels + i;
      memory[i] = growth.decays->by_channel(at) * left * (memory[i] + 1);
      longest[i] = larger(longest[i], memory[i]);
      systematic[i] = larger(systematic[i], step_error(g.value(at)) * memory[i] / 2);
      growth.noise(at) += remembered_noise(g.at(at), memory[i]);
    }
  }
  growth.memory = std::max(1.0, longest.maxCoeff());
  growth.systematic = systematic.maxCoeff();
}

}  // namespace

Precision precision_of(const Scan& s) {
  const Numerics& n = s.k->tape->numerics;
  const double d = s.k->value.cols();
  const double dv = s.v->value.cols();
  const bool rounds = s.tensor_cores && n.weights && n.work.digits < kFp32.digits;
  Precision p{.fp32 = square(n.step) * (d + dv + kShortestChunk) / 6,
              .underflow = kFlushVariance,
              .per_token = square(kEpsilon),
              .systematic = n.step * std::max(d, dv) / 2,
              .format = rounds ? n.work : kFp32};
  p.operand = p.fp32;
  if (rounds) {
    // A product of fp32 intermediates truncates them to tf32, by its u on average.
    const double extra = (int(n.scaled_query) + 2 * int(n.scores)) / 4.0;
    p.operand += variance_of(n.work) * (1 + extra) + square(kTf32.u());
    p.underflow += variance_of(n.work) * square(n.work.min_normal);
    p.systematic += (n.tf32_operands ? 4 : 2) * kTf32.u();
  }
  if (n.polynomial_exp) p.per_token += square(0x1p-13);
  if (n.half_sums || n.block_sums) {
    p.per_token += variance_of(n.work) / (n.half_sums ? 1 : 16);
    p.operand += variance_of(n.work) * (n.half_sums ? std::max(d, dv) / 4 : 1);
    p.underflow += variance_of(n.work) * square(n.work.min_normal);
    p.format = n.work;
  }
  p.underflow *= std::max(1.0, square(s.scale));  // which may be applied last
  return p;
}

Decays decays_of(const Matrix& g) {
  Decays decays{Matrix(g.rows(), g.cols()), Vector(g.rows())};
  for_blocks(g.rows(), g.cols(), [&](Range block) {
    flat(decays.by_channel, block) = flat(g, block).exp();
    for (int64_t t = block.begin; t < block.end; ++t) {
      decays.slowest[t] = decays.by_channel.row(t).maxCoeff();
    }
  });
  return decays;
}

ErrorGrowth error_growth(const Scan& s, const Precision& precision, const Decays& decays,
                         Direction direction) {
  const int64_t tokens = decays.by_channel.rows();
  ErrorGrowth growth{.decays = &decays,
                     .direction = direction,
                     .noise = Matrix(tokens, decays.by_channel.cols()),
                     .unerased = Vector::Ones(tokens)};
  growth.retained = retained_shares(s, growth);
  const Vector slowest = decays.slowest * growth.retained.sqrt();
  growth.repeats = repeat_weights(
      direction == Direction::forward ? s.ids->forward : s.ids->backward, slowest, growth);
  set_cumulative_noise(s, precision, growth);
  add_remembered_noise(*s.g, growth);
  double age = 0;
  for (int64_t step = 0; step < tokens && s.a; ++step) {
    const int64_t t = growth.token_at(step);
    age = square(slowest[t]) * age + 1;
    growth.unerased[t] = std::min(1.0, 2 * double(s.chunk) / age);
  }
  return growth;
}

}  // namespace attncheck::linear
