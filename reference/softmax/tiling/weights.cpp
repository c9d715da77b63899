// One line of the softmax, with its errors.
#include <numeric>
#include <utility>

#include "reference/softmax/tiling/tile.hpp"

namespace attncheck::softmax {
namespace {

// A line's scores, and after them the sink's in a pack of its own, if there is one.
struct Scores {
  DotLine keys;
  int64_t key_packs;
  int64_t packs;
  Packed sink;

  Packed operator[](int64_t j) const { return j < key_packs ? keys[j] : sink; }
};

// Writes the errors of weights that are past the linear limit. Returns how far the LSE can move.
double widen(const Scores& s, const QueryState<double>& query, const Pack* reaches, Pack* errors) {
  const auto log_weight = [&](int64_t j) { return s[j].value - query.top - query.log_sum; };
  const auto seen = [&](int64_t j, Pack x) { return s[j].value > -kInfinity ? x : 0; };
  Pack most = splat<Pack>(-kInfinity);
  for (int64_t j = 0; j < s.packs; ++j) most = max(most, log_weight(j) + reaches[j]);
  const double highest = max_of(most);
  Pack sum{};
  for (int64_t j = 0; j < s.packs; ++j) {
    sum += seen(j, bounded_exp(log_weight(j) + reaches[j] - highest));
  }
  const double shift = highest + std::log(sum_of(sum));
  for (int64_t j = 0; j < s.packs; ++j) {
    errors[j] = seen(j, wide_weight_error(log_weight(j), reaches[j], shift));
  }
  const auto* scores = reinterpret_cast<const double*>(s.keys.stored.value);
  const int64_t top = std::find(scores, scores + s.key_packs * kLanes, query.top) - scores;
  double& of_top = reinterpret_cast<double*>(errors)[top];
  const double own = std::exchange(of_top, 0);
  of_top = top_weight_error(own, sum_of(std::accumulate(errors, errors + s.packs, Pack{})));
  return shift;
}

}  // namespace

[[gnu::flatten]] QueryState<double> softmax_line(DotLine keys, int64_t packs, const Scalar& sink,
                                                 const Numerics& numerics, Line p) {
  const bool has_sink = sink.value > -kInfinity;
  Packed sink_pack{.value = splat<Pack>(-kInfinity), .variance = splat<Pack>(sink.variance)};
  sink_pack.value[0] = sink.value;
  const Scores s{
      .keys = keys, .key_packs = packs, .packs = packs + int(has_sink), .sink = sink_pack};

  Pack highest = splat<Pack>(-kInfinity);
  Pack terms{};
  for (int64_t j = 0; j < s.packs; ++j) {
    highest = max(highest, s[j].value);
    terms += s[j].value > -kInfinity ? 1.0 : 0.0;
  }
  QueryState<double> query{.lse = {.value = -kInfinity}, .bend = 1, .terms = sum_of(terms)};
  if (query.terms == 0) {
    for (int64_t j = 0; j < packs; ++j) p.set(j, {});
    return query;
  }
  query.top = max_of(highest);

  const ExponentError exponent_error(numerics);
  const Pack top = splat<Pack>(query.top);
  const bool bounds = numerics.bounds;
  Pack* reaches = p.variance;
  Pack sums{};
  Pack farthest{};
  for (int64_t j = 0; j < s.packs; ++j) {
    const Packed score = s[j];
    const Pack weight = exp(max(score.value - top, kLowestLog));
    sums += p.value[j] = score.value > -kInfinity ? weight : 0;
    if (!bounds) continue;
    reaches[j] = counted_reach(score.value, top, exponent_error(score, top));
    farthest = max(farthest, reaches[j]);
  }
  const double sum = sum_of(sums);
  query.log_sum = std::log(sum);
  query.lse.value = query.top + query.log_sum;

  const double share = 1 / sum;
  if (max_of(farthest) >= kLinearLimit) {
    query.wide = 1;
    query.lse.systematic = widen(s, query, reaches, p.systematic);
    for (int64_t j = 0; j < s.packs; ++j) {
      p.set(j, {.value = share * p.value[j], .systematic = p.systematic[j]});
    }
  } else {
    const double bend = query.bend = bend_of(max_of(farthest));
    Pack systematic{};
    p.fill(s.packs, bounds, [&](int64_t j) {
      const Packed weight = linear_weight(share * p.value[j], exponent_error(s[j], top), bend);
      if (bounds) systematic += weight.systematic;
      return weight;
    });
    query.lse.systematic = sum_of(systematic);
  }
  if (has_sink) query.sink = {p.value[packs][0], p.variance[packs][0], p.systematic[packs][0]};
  return query;
}

}  // namespace attncheck::softmax
