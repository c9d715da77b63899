// Sums the terms of dg, and gathers what bounds/gate_gradient.hpp needs for its error.
#include "reference/linear/scan/gate_gradient.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "reference/linear/bounds/gate_gradient.hpp"

namespace attncheck::linear {
namespace {

// Adds the variance of the terms' sum over a token's chunk. Of the chunk that starts there and the
// one that ends there, the larger sums count.
void add_chunk_variances(Matrix& variances, const Estimate& terms, int64_t chunk) {
  const int64_t tokens = variances.rows();
  const int64_t n = variances.cols();
  // The sums of values, of squares and of variances before each token that a chunk can still reach.
  const uint64_t kept = std::bit_ceil(uint64_t(std::min(2 * chunk, tokens + 1)));
  Matrix ring(kept, 3 * n);
  const auto before = [&](int64_t t) { return &ring(t & (kept - 1), 0); };
  ring.row(0) = 0;
  for (int64_t t = 0, summed = 0; t < tokens; ++t) {
    for (; summed < std::min(t + chunk, tokens); ++summed) {
      const double* from = before(summed);
      double* to = before(summed + 1);
#pragma omp simd
      for (int64_t i = 0; i < n; ++i) {
        to[i] = from[i] + terms.value(summed, i);
        to[n + i] = from[n + i] + square(terms.value(summed, i));
        to[2 * n + i] = from[2 * n + i] + terms.variance(summed, i);
      }
    }
    const auto larger_sum = [first = before(std::max<int64_t>(t - chunk + 1, 0)), own = before(t),
                             next = before(t + 1), end = before(summed)](int64_t i) {
      return larger(std::abs(end[i] - own[i]), std::abs(next[i] - first[i]));
    };
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) {
      variances(t, i) += within_chunk_variance(larger_sum(2 * n + i), larger_sum(i),
                                               larger_sum(n + i), double(chunk));
    }
  }
}

}  // namespace

GateGradient::GateGradient(const Scan& s)
    : s_(s),
      differences_(zeros(s.g->value.rows(), s.g->value.cols())),
      within_chunk_(zeros(s.g->value.rows(), s.g->value.cols())),
      whole_sequence_(Vector::Zero(s.g->value.cols())) {}

void GateGradient::add(const Estimate& x, const Estimate& dx, double sign, bool before) {
  const int64_t tokens = differences_.rows();
  // An error of x itself is in every term alike, and cancels with them.
  const Estimate terms = reshaped(product_with_value(x, dx), tokens, differences_.cols());
  s_.g->tape->check_range(terms, kFp32);
  const int64_t shift = before ? 1 : 0;
  for_blocks(tokens - shift, differences_.cols(), [&](Range block) {
    flat(differences_, block) += sign * flat(terms.value, {block.begin + shift, block.end + shift});
  });
  for (int64_t t = 0; t < tokens; ++t) whole_sequence_ += terms.variance.row(t);
  if (s_.chunk > 1) add_chunk_variances(within_chunk_, terms, s_.chunk);
}

Estimate GateGradient::finish(const Vector& last, const State& forward, const Estimate& backward,
                              double correlated) {
  const Precision& p = forward.precision;
  const ErrorGrowth& growth = forward.growth;
  const int64_t tokens = growth.tokens();
  const bool by_head = differences_.cols() == 1;
  Estimate dg{.value = std::move(differences_), .variance = std::move(within_chunk_)};
  Vector running = by_head ? Vector::Constant(1, last.sum()) : last;
  Vector squares = Vector::Zero(running.size());
  for (int64_t t = tokens - 1; t >= 0; --t) {
    dg.value.row(t) = running += dg.value.row(t);
    squares += running.square();
  }

  const double share = recurrent_share(growth.memory, p);
  const double periodic = 1 + mean_repeats(s_.ids->backward) / 64;
  const Vector recurrent = periodic * (share * whole_sequence_ + square(kEpsilon) * squares);

  const double saved = s_.saved ? variance_of(*s_.saved) : 0;
  const StoredStates stored{
      .rounding = 2 * p.operand + saved,
      .underflow = p.underflow + (s_.saved ? saved * square(s_.saved->min_normal) : 0),
      .correlated = correlated};
  const int64_t d = last.size();
  const double dv = s_.v->value.cols();
  for_rows(tokens, d, [&](int64_t t) {
    const auto between = [&, stored](int64_t i, int64_t gate) {
      return dv * between_chunks_variance(
                      forward.mean_squares.at(t * d + i), backward.at(t * d + i),
                      growth.decays->by_channel(t, gate), growth.noise(t, gate), stored);
    };
    dg.variance.row(t) += p.operand * dg.value.row(t).square() + recurrent;
    if (by_head) {
      dg.variance(t) += Vector::NullaryExpr(d, [&](int64_t i) { return between(i, 0); }).sum();
    } else {
#pragma omp simd
      for (int64_t i = 0; i < d; ++i) dg.variance(t, i) += between(i, i);
    }
  });

  const double summed = share * double(tokens);
  dg.correlated_tokens = std::max<double>(s_.chunk, growth.memory) +
                         double(tokens) * summed / (summed + double(s_.chunk));
  return dg;
}

}  // namespace attncheck::linear
