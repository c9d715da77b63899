// The precision of a scan, and how its errors fade and repeat from token to token.
#include "reference/linear/scan/error_growth.hpp"

#include <algorithm>
#include <cmath>

namespace attncheck::linear {
namespace {

constexpr int64_t kLeastWindow = 64;  // of a cumulative gate

// The share of its variance that an error keeps at each step, beyond the decay. The covariance P of
// one column's error follows P ← Φ P Φᵀ + I, with Φ = diag(eᵍ) + b aᵀ.
Vector erasure(const Scan& s, const Pace& pace) {
  Vector retained = Vector::Ones(pace.tokens());
  if (!s.a) return retained;
  const int64_t d = s.k->value.cols();
  const int64_t packs = parts_in(d, kLanes);
  PackedRows covariance(d, d);
  Matrix vectors = Matrix::Zero(7, packs * kLanes + PackedRows::kBlock);
  double* p = row_of(vectors, 0);
  double* a = row_of(vectors, 1);
  double* b = row_of(vectors, 2);
  double* decay = row_of(vectors, 3);
  // One pass applies the last token's Φ and finds P a.
  double* last_p = row_of(vectors, 4);
  double* last_b = row_of(vectors, 5);
  double* last_decay = row_of(vectors, 6);
  for (int64_t step = 0; step < pace.tokens(); ++step) {
    const int64_t t = pace.token_at(step);
    for (int64_t i = 0; i < packs; ++i) {
      const Pack kept = channel_pack(pace.decays->kept, t, i);
      Pack reads = row_pack(s.a->value, t, i);
      Pack writes = row_pack((s.b ? s.b : s.k)->value, t, i);
      if (s.is_delta()) reads *= kept;
      if (pace.direction == Direction::backward) std::swap(reads, writes);
      store(a + i * kLanes, reads);
      store(b + i * kLanes, writes);
      store(decay + i * kLanes, kept);
    }
    covariance.update(p, [=](int64_t row, int64_t i, Pack& x) {
      const auto at = [i](const double* all) { return load(all + i * kLanes); };
      x = last_decay[row] * at(last_decay) * x + last_p[row] * at(last_b) +
          last_b[row] * at(last_p);
      return x * at(a);
    });
    double before = 0;
    for (int64_t i = 0; i < d; ++i) {
      covariance.add(i, i, 1);
      before += square(decay[i]) * covariance.at(i, i);
    }
    const auto [apa] =
        sums_along<1>(d, [=](auto at) { return std::array{at(a) * (at(p) + at(a))}; });
    const double half = apa / 2;
#pragma omp simd
    for (int64_t i = 0; i < d; ++i) p[i] = decay[i] * (p[i] + a[i]) + half * b[i];
    const auto [pb] = sums_along<1>(d, [=](auto at) { return std::array{at(p) * at(b)}; });
    if (pb < 0) retained[t] = before > 0 ? std::max(1 + 2 * pb / before, 0.0) : 0;
    std::swap(p, last_p);
    std::swap(b, last_b);
    std::swap(decay, last_decay);
  }
  return retained;
}

// (Σ of n equal errors, each decayed by D)² = Σ D² (1 + 2 c), where c counts the earlier ones.
Vector tie_weights(const std::vector<int64_t>& kinds, const Vector& slowest, const Pace& pace) {
  const int64_t tokens = slowest.size();
  Vector weights = Vector::Ones(tokens);
  if (tokens == 0 || kinds.back() == tokens - 1) return weights;  // all differ
  Vector count = Vector::Zero(tokens);
  Vector since = Vector::Zero(tokens);
  double elapsed = 0;
  for (int64_t step = 0; step < tokens; ++step) {
    const int64_t t = pace.token_at(step);
    const int64_t kind = kinds[t];
    elapsed += std::log(std::clamp(slowest[t], 1e-30, 1.0));
    const double earlier = count[kind] > 0 ? count[kind] * std::exp(elapsed - since[kind]) : 0;
    weights[t] = 1 + 2 * earlier;
    count[kind] = earlier + 1;
    since[kind] = elapsed;
  }
  return weights;
}

// A decay is the difference of two rounded sums, whose errors a whole row of the state shares.
void set_cumulative_noise(const Scan& s, double carry, Pace& pace) {
  const Matrix& g = s.g->value;
  const int64_t window = std::max(s.chunk, kLeastWindow);
  const int64_t channels = g.cols();
  Matrix running = Matrix::Zero(2, channels);
  double* cumulative = row_of(running, 0);
  for (int64_t t = 0; t < g.rows(); ++t) {
    const double* entering = row_of(g, t);
    const double* leaving = t >= window ? row_of(g, t - window) : row_of(running, 1);
    double* noise = row_of(pace.noise, t);
    const double own = carry * pace.ties[t];
#pragma omp simd
    for (int64_t i = 0; i < channels; ++i) {
      cumulative[i] = cumulative[i] + std::abs(entering[i]) - std::abs(leaving[i]);
      noise[i] = 2 * square(kEpsilon * cumulative[i]) + own;
    }
  }
}

// The error η of eᵍ and of the addition can have one sign at every step. Its worst case, η times
// the memory m, is 3 σ.
void add_remembered_noise(const Estimate& gates, Pace& pace) {
  const int64_t channels = gates.value.cols();
  Matrix running = Matrix::Zero(3, channels);
  double* memory = row_of(running, 0);
  double* longest = row_of(running, 1);
  double* drift = row_of(running, 2);
  for (int64_t step = 0; step < pace.tokens(); ++step) {
    const int64_t t = pace.token_at(step);
    const double left = std::sqrt(pace.retained[t]);
    const double* g = row_of(gates.value, t);
    const double* variance = row_of(gates.variance, t);
    const double* kept = row_of(pace.decays->kept, t);
    double* noise = row_of(pace.noise, t);
#pragma omp simd
    for (int64_t i = 0; i < channels; ++i) {
      const double eta = kEpsilon * (g[i] == 0 ? 1 : 4 + 2 * std::abs(g[i]));
      const double m = kept[i] * left * (memory[i] + 1);
      noise[i] += (square(eta) * (1.0 / 9) + variance[i]) * (1 + 2 * m);
      memory[i] = m;
      longest[i] = larger(longest[i], m);
      drift[i] = larger(drift[i], eta * m / 2);
    }
  }
  pace.memory = std::max(1.0, running.row(1).maxCoeff());
  pace.drift = running.row(2).maxCoeff();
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

Decays decays_of(const Matrix& g) {
  Decays decays{Matrix(g.rows(), g.cols()), Vector(g.rows())};
  for_blocks(g.rows(), g.cols(), [&](Range block) {
    flat(decays.kept, block) = flat(g, block).exp();
    for (int64_t t = block.begin; t < block.end; ++t) {
      decays.slowest[t] = decays.kept.row(t).maxCoeff();
    }
  });
  return decays;
}

Pace pace_of(const Scan& s, const Precision& precision, const Decays& decays, Direction direction) {
  const int64_t tokens = decays.kept.rows();
  Pace pace{.decays = &decays,
            .direction = direction,
            .noise = Matrix(tokens, decays.kept.cols()),
            .recent = Vector::Ones(tokens)};
  const Vector retained = erasure(s, pace);
  // A chunk erases none of its own errors, so each lives one chunk longer.
  pace.retained = 1 - (1 - retained) / (1 + double(s.chunk) * (1 - retained));
  const Vector slowest = decays.slowest * pace.retained.sqrt();
  pace.ties = tie_weights(
      direction == Direction::forward ? s.likeness->forward : s.likeness->backward, slowest, pace);
  set_cumulative_noise(s, precision.carry, pace);
  add_remembered_noise(*s.g, pace);
  double age = 0;
  for (int64_t step = 0; step < tokens && s.a; ++step) {
    const int64_t t = pace.token_at(step);
    age = square(slowest[t]) * age + 1;
    pace.recent[t] = std::min(1.0, 2 * double(s.chunk) / age);
  }
  return pace;
}

}  // namespace attncheck::linear
