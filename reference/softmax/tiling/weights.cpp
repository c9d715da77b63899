// One line of the softmax, with its errors.
#include "reference/softmax/tiling/weights.hpp"

#include <numeric>
#include <utility>

namespace attncheck::softmax {
namespace {

// A line's scores, and after them the sink's in a pack of its own, if there is one.
struct Scores {
  DotLine keys;
  int64_t key_packs;
  int64_t packs;
  Uncertain sink;

  Uncertain operator[](int64_t j) const { return j < key_packs ? keys[j] : sink; }
};

// Large errors: bound each weight by the most that its own score and the LSE can move. The largest
// weight loses no more than the others gain. Returns how far the LSE can move.
double widen(const Scores& s, const QueryState& query, const Pack* reaches, Pack* bias) {
  const auto log_weight = [&](int64_t j) { return s[j].value - query.top - query.log_sum; };
  const auto seen = [&](int64_t j, Pack x) { return s[j].value > -kInfinity ? x : 0; };
  Pack most = splat(-kInfinity);
  for (int64_t j = 0; j < s.packs; ++j) most = max(most, log_weight(j) + reaches[j]);
  const double highest = max_of(most);
  Pack sum{};
  for (int64_t j = 0; j < s.packs; ++j) {
    sum += seen(j, bounded_exp(log_weight(j) + reaches[j] - highest));
  }
  const double shift = highest + std::log(sum_of(sum));
  for (int64_t j = 0; j < s.packs; ++j) {
    const Pack log = log_weight(j);
    const Pack weight = bounded_exp(log);
    bias[j] = seen(j, max(min(bounded_exp(log + reaches[j] + shift), 1) - weight,
                          weight - bounded_exp(log - reaches[j] - shift)));
  }
  const auto* scores = reinterpret_cast<const double*>(s.keys.value);
  const int64_t top = std::find(scores, scores + s.key_packs * kLanes, query.top) - scores;
  double& of_top = reinterpret_cast<double*>(bias)[top];
  const double own = std::exchange(of_top, 0);
  of_top = std::min(own, sum_of(std::accumulate(bias, bias + s.packs, Pack{})) + kExpError);
  return shift;
}

}  // namespace

[[gnu::flatten]] QueryState softmax_line(DotLine keys, int64_t packs, const Scalar& sink,
                                         const Numerics& numerics, Line p) {
  const bool has_sink = sink.value > -kInfinity;
  Uncertain sink_pack = spread({.value = -kInfinity, .variance = sink.variance});
  sink_pack.value[0] = sink.value;
  const Scores s{
      .keys = keys, .key_packs = packs, .packs = packs + int(has_sink), .sink = sink_pack};

  Pack highest = splat(-kInfinity);
  Pack terms{};
  for (int64_t j = 0; j < s.packs; ++j) {
    highest = max(highest, s[j].value);
    terms += s[j].value > -kInfinity ? 1.0 : 0.0;
  }
  QueryState query{.terms = sum_of(terms)};
  if (query.terms == 0) {
    for (int64_t j = 0; j < packs; ++j) p.set(j, {});
    return query;
  }
  query.top = max_of(highest);

  const ExponentError exponent_error(numerics);
  const Pack top = splat(query.top);
  const bool bounds = numerics.bounds;
  Pack* reaches = p.variance;
  Pack sums{};
  Pack farthest{};
  for (int64_t j = 0; j < s.packs; ++j) {
    const Uncertain score = s[j];
    const Pack weight = exp(max(score.value - top, kLowestLog));
    sums += p.value[j] = score.value > -kInfinity ? weight : 0;
    if (!bounds) continue;
    // A score that no error brings back, as under a bias of -3e38, leaves the others linear.
    const Pack far = reach(exponent_error(score, top));
    reaches[j] = score.value + 2 * far - top >= kLowestLog ? far : 0;
    farthest = max(farthest, reaches[j]);
  }
  const double sum = sum_of(sums);
  query.log_sum = std::log(sum);
  query.lse.value = query.top + query.log_sum;

  const double share = 1 / sum;
  query.wide = max_of(farthest) >= kLinearLimit;
  if (query.wide) {
    query.lse.bias = widen(s, query, reaches, p.bias);
    for (int64_t j = 0; j < s.packs; ++j)
      p.set(j, {.value = share * p.value[j], .bias = p.bias[j]});
  } else {
    // δO = Σ P δS (V − O), and (V − O)² ≤ 2 V² + 2 O².
    const double bend = query.bend = std::exp(2 * max_of(farthest));
    Pack bias{};
    p.fill(s.packs, bounds, [&](int64_t j) {
      const Pack weight = share * p.value[j];
      const Uncertain error = where(weight > 0, exponent_error(s[j], top));
      const Uncertain x{.value = weight,
                        .variance = 2 * square(bend * weight) * error.variance,
                        .bias = bend * weight * error.bias};
      if (bounds) bias += x.bias;
      return x;
    });
    query.lse.bias = sum_of(bias);
  }
  if (has_sink) query.sink = first_of(p[packs]);
  return query;
}

void Recalled::set(int lane, const QueryState& query) {
  top[lane] = query.top;
  log_sum[lane] = query.log_sum;
  bend[lane] = query.bend;
  lse_noise[lane] = query.lse.variance + square(query.lse.bias);
  delta.value[lane] = query.delta.value;
  delta.variance[lane] = query.delta.variance;
  delta.bias[lane] = query.delta.bias;
  wide_reach[lane] = query.wide ? reach(query.lse) : 0;
  underflow[lane] = query.underflow;
  common_error[lane] = query.common_error();
}

[[gnu::flatten]] Recalled Recalled::in_every_lane(const QueryState& query) {
  Recalled all;
#pragma GCC unroll 8
  for (int lane = 0; lane < kLanes; ++lane) all.set(lane, query);
  return all;
}

}  // namespace attncheck::softmax
