// P = softmax(S), O = P V, the LSE, and the Δ = Σ dO O that the backward pass starts from.
#include "reference/softmax/tiling/tile.hpp"

namespace attncheck::softmax {
namespace {

constexpr double kLogError = 0x1p-20;
constexpr double kLazyRescale = 256;  // a kernel may let its weights grow to this before rescaling

// Sums along a query's line. The variances count ties.
struct LineSums {
  double score_variance;  // of P before it was rounded
  double score_sigma;     // where the line shares an error
  double variance;        // of P
  double bias;
  Scalar delta;  // the error of Σ P dP
};

// An error that all the scores share cancels in P, but not in the LSE.
bool shares_error(const Tile& tile, int64_t i) {
  return tile.s.shared[i] > 0 || tile.slice.numerics.scores;
}

// Adds line `i` of the rounded P to O.
[[gnu::flatten]] LineSums add_weights(const Tile& tile, int64_t i, Rounded rounded,
                                      double underflow, const Dropout& drop, Summation& o) {
  // Equal keys are cast alike, also where a bias sets their weights apart.
  const Copies copies(tile.s.copies);
  const bool shared = shares_error(tile, i);
  const bool backward = tile.dp.lines.value && tile.slice.numerics.bounds;
  const DotLine dp_line = backward ? tile.dp[i] : DotLine{};
  const Pack* keep = tile.keep ? tile.keep[i] : nullptr;
  Pack score_variance{}, score_sigma{}, variance{}, bias{};
  Pack through_p{}, through_dp{}, delta_bias{};
  const Pack* next_scores = tile.s.lines.value[i + 1];
  o.add_line(0, [&](int64_t j) {
    fetch(next_scores + j);
    Uncertain p = rounded[j];
    if (underflow > 0) p.bias += min(p.value, underflow);
    const Pack ties = max(copies[j], rounded.ties(j));
    score_variance += rounded.before.variance[j] * ties;
    if (shared) score_sigma += sqrt(rounded.before.variance[j]);
    variance += p.variance * ties;
    bias += p.bias;
    if (backward) {
      const Uncertain dp = dp_line[j];
      through_p += p.variance * ties * square(dp.value);
      through_dp += p.value * sqrt(dp.variance);
      delta_bias += p.bias * abs(dp.value) + p.value * dp.bias;
    }
    return Term{keep != nullptr ? drop(p, keep[j]) : p, ties};
  });
  return {.score_variance = sum_of(score_variance),
          .score_sigma = sum_of(score_sigma),
          .variance = sum_of(variance),
          .bias = sum_of(bias),
          .delta = {.variance = sum_of(through_p) + square(sum_of(through_dp)),
                    .bias = sum_of(delta_bias)}};
}

// Completes the error of the LSE, and adds that of the denominator to line `i` of O.
void normalise(const Slice& slice, QueryState& query, const LineSums& p, int64_t i,
               QueryTile& result) {
  const Numerics& numerics = slice.numerics;
  const double n = query.terms;
  double variance = p.score_variance + query.sink.variance;
  double bias = query.common_error() + (n + 2) * kU;
  if (numerics.rounded_sum) {
    variance =
        p.variance + query.sink.variance + variance_of(numerics.work) * square(query.sink.value);
    bias += query.wide ? numerics.work.u() : p.bias + query.sink.bias - query.lse.bias;
  }
  if (numerics.half_sums) variance += variance_of(numerics.work) * n * std::max(n / 64, 1.0);

  query.lse.variance = variance;
  query.lse.bias = (query.wide ? query.lse.bias : 0) + bias + kLogError +
                   4 * kU * (std::abs(query.top) + query.log_sum);
  result.lse.set(i, 0, {query.lse.value, variance + square(p.score_sigma), query.lse.bias});

  // A 16-bit denominator can stall far below the true one.
  if (!query.wide && reach(query.lse) > kLinearLimit) {
    query.wide = true;
    const double far = reach(query.lse);
    bias += std::max(std::expm1(std::min(far, std::log(n + 1))) - far, 0.0);
  }
  const Line o = result.o[i];
  for (int64_t c = 0, packs = result.o.value.packs(); c < packs; ++c) {
    o.variance[c] += variance * square(o.value[c]);
    o.bias[c] += bias * abs(o.value[c]);
  }

  const double unnormalised = slice.v.largest * std::exp(query.log_sum);
  result.o.overflows |=
      unnormalised * kLazyRescale > kFp32.max ||
      ((numerics.half_sums || numerics.block_sums) && unnormalised > numerics.work.max);
}

// Δ is either Σ P dP, or Σ dO O with the stored O, into which the errors of P enter as Σ δP dP.
// Returns whether the stored O can overflow, as dropout's factor can make it.
bool find_deltas(Slice& slice, Range rows, const std::vector<LineSums>& sums, Sums& o) {
  const int64_t width = o.value.columns();
  const int64_t packs = o.value.packs();
  Rounder storing(width, slice.stored, 0, slice.numerics.bounds);
  Pack largest{};
  for (int64_t i = 0; i < rows.size(); ++i) {
    QueryState& query = slice.states[rows.begin + i];
    const Pack* d_o = slice.d_o.value[rows.begin + i];
    const Line exact = o[i];
    Pack value{}, variance{}, bias{};
    for (int64_t c = 0; c < packs; ++c) value += d_o[c] * exact.value[c];
    const double delta = query.delta.value = sum_of(value);
    if (!slice.numerics.bounds) continue;

    for (int64_t c = 0; c < packs; ++c) storing.line().set(c, {.value = exact.value[c]});
    const Rounded stored = storing.round();
    for (int64_t c = 0; c < packs; ++c) {
      variance += (stored[c].variance + exact.variance[c] + square(exact.bias[c])) *
                  max(stored.ties(c), 1) * square(d_o[c]);
      bias += stored[c].bias * abs(d_o[c]);
      largest = max(largest, abs(exact.value[c]) + reach(exact[c]));
    }
    query.delta.variance =
        sums[i].delta.variance + sum_of(variance) + query.lse.variance * square(delta);
    query.delta.bias = sums[i].delta.bias + sum_of(bias) +
                       (query.terms + double(width)) * slice.numerics.step * std::abs(delta);
  }
  return max_of(largest) > slice.stored.max;
}

void forward(Slice& slice, const Tile& tile, QueryTile& result) {
  const Range rows = tile.lines;
  const Format format = slice.weight_format();
  const Dropout drop(slice);
  Grid p(rows.size(), tile.columns.size());
  Summation o(p, slice.v, tile.columns, slice.numerics);
  Rounder rounder = slice.weight_rounder(tile.columns.size(), format);
  std::vector<LineSums> sums(rows.size());
  for (int64_t i = 0; i < rows.size(); ++i) {
    QueryState& query = slice.states[rows.begin + i];
    query = softmax_line(tile.s[i], tile.packs(), sink_score(slice, slice.queries[rows.begin + i]),
                         slice.numerics, rounder.line());
    if (!std::isinf(slice.fixed_shift)) {
      query.underflow = std::exp(std::min(slice.fixed_shift - query.lse.value, 200.0));
    }
    sums[i] =
        add_weights(tile, i, rounder.round(), underflow_step(format) * query.underflow, drop, o);
  }
  result.o = o.sum(Partials::anywhere);
  result.o.overflows |= tile.s.overflows;

  result.lse = {Lines(rows.size(), 1), std::vector<double>(rows.size(), 1), tile.s.overflows};
  for (int64_t i = 0; i < rows.size(); ++i) {
    QueryState& query = slice.states[rows.begin + i];
    result.lse.set(i, 0, {.value = query.lse.value});
    if (query.terms > 0 && slice.numerics.bounds) normalise(slice, query, sums[i], i, result);
  }
  if (!slice.d_o.value) return;
  result.delta_overflows = find_deltas(slice, rows, sums, result.o) || result.o.overflows;
}

}  // namespace

QueryTile query_tile(Slice& slice, Range rows) {
  QueryTile result{.keys = {slice.queries[rows.begin].begin, slice.queries[rows.end - 1].end}};
  Tile tile = make_tile(slice, true, rows, {result.keys});
  forward(slice, tile, result);
  if (slice.d_o.value) query_gradients(tile, result);
  return result;
}

}  // namespace attncheck::softmax
