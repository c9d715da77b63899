// P = softmax(S), O = P V, the LSE, and the Δ = Σ dO O that the backward pass starts from.
#include "reference/softmax/tiling/tile.hpp"

namespace attncheck::softmax {
namespace {

// Sums along a query's line.
struct LineSums {
  WeightErrors<Pack> weights;
  DeltaErrors<Pack> delta;
};

// Adds line `i` of the rounded P to O.
[[gnu::flatten]] LineSums add_weights(Tile& tile, int64_t i, Rounded rounded, double underflow,
                                      Summation& o) {
  // Equal keys are cast alike, also where a bias sets their weights apart.
  const Pack* copies = tile.s.copies[0];
  const bool shared = tile.s.shared[i] > 0 || tile.slice.numerics.scores;
  const bool backward = tile.dp.lines.value && tile.slice.numerics.bounds;
  const DotLine dp = backward ? tile.dp[i] : DotLine{};
  const Pack* keep = tile.keep ? tile.keep[i] : nullptr;
  const Dropout drop = tile.drop;
  LineSums sums{};
  o.set_line(i, 0, [&](int64_t j) {
    const Packed p = underflow > 0 ? fixed_shift(rounded[j], underflow) : rounded[j];
    const Pack ties = max(copies[j], rounded.ties(j));
    sums.weights.add(rounded.before.variance[j], p, ties, shared);
    if (backward) sums.delta.add_key(p, ties, dp[j]);
    return Term{keep != nullptr ? drop(p, keep[j]) : p, ties};
  });
  return LineSums(sums);  // a copy, so that the sums stay in registers
}

// Completes the error of the LSE, and adds that of the denominator to line `i` of O.
void normalise_line(const Slice& slice, QueryState<double>& query, const WeightErrors<Pack>& sums,
                    int64_t i, QueryTile& result) {
  const Normalised normalised =
      normalise(query,
                {sum_of(sums.variance), sum_of(sums.sigma), sum_of(sums.rounded_variance),
                 sum_of(sums.rounded_systematic)},
                slice.numerics);
  result.lse.set(i, 0, normalised.lse);
  const Line o = result.o[i];
  o.fill(result.o.value.packs(), true,
         [&](int64_t c) { return with_relative(o[c], o.value[c], normalised.error); });
  result.o.overflows |= unnormalised_overflows(query, slice.v.largest, slice.numerics);
}

// Returns whether the stored O can overflow, as dropout's factor can make it.
bool find_deltas(Slice& slice, Range rows, const std::vector<LineSums>& sums, Sums& o) {
  const int64_t width = o.value.columns();
  const int64_t packs = o.value.packs();
  Rounder storing(width, slice.stored, 0, slice.numerics.bounds);
  Pack largest{};
  for (int64_t i = 0; i < rows.size(); ++i) {
    QueryState<double>& query = slice.states[rows.begin + i];
    const Pack* d_o = slice.d_o.value[rows.begin + i];
    const Line exact = o[i];
    Pack value{};
    for (int64_t c = 0; c < packs; ++c) value += d_o[c] * exact.value[c];
    const double d_lse = slice.queries[rows.begin + i].d_lse;
    query.delta.value = sum_of(value);
    if (!slice.numerics.bounds) {
      query.delta.value -= d_lse;
      continue;
    }

    const Rounded stored =
        storing.round([&](int64_t c) { return Packed{.value = exact.value[c]}; });
    DeltaErrors<Pack> errors = sums[i].delta;
    for (int64_t c = 0; c < packs; ++c) {
      errors.add_channel(exact[c], stored[c], stored.ties(c), d_o[c]);
      largest = max(largest, size_of(exact[c]));
    }
    query.delta =
        delta_of(query, {sum_of(errors.variance), sum_of(errors.sigma), sum_of(errors.systematic)},
                 double(width), slice.numerics.step);
    if (d_lse != 0) query.delta = through_lse(query.delta, d_lse);
  }
  return max_of(largest) > slice.stored.max;
}

void forward(Slice& slice, Tile& tile, QueryTile& result) {
  const Range rows = tile.lines;
  const Format format = slice.weight_format();
  Grid p(rows.size(), tile.columns.size());
  Summation o(p, slice.v, tile.columns, slice.numerics);
  Rounder rounder = slice.weight_rounder(tile.columns.size(), format);
  std::vector<LineSums> sums(rows.size());
  for (int64_t i = 0; i < rows.size(); ++i) {
    QueryState<double>& query = slice.states[rows.begin + i];
    query = softmax_line(tile.s[i], tile.packs(), slice.sink_score(rows.begin + i), slice.numerics,
                         rounder.line());
    if (slice.numerics.fp8_weights) rounder.set_min_normal(fp8_weight_floor(format, query));
    if (slice.has_fixed_shift())
      query.underflow = underflow_factor(slice.settings.fixed_shift, query.lse.value);
    sums[i] = add_weights(tile, i, rounder.round(), underflow_step(format) * query.underflow, o);
  }
  result.o = o.sum(Partials::anywhere);
  result.o.overflows |= tile.s.overflows;

  result.lse = {Lines(rows.size(), 1), std::vector<double>(rows.size(), 1), tile.s.overflows};
  for (int64_t i = 0; i < rows.size(); ++i) {
    QueryState<double>& query = slice.states[rows.begin + i];
    result.lse.set(i, 0, {.value = query.lse.value});
    if (query.terms > 0 && slice.numerics.bounds)
      normalise_line(slice, query, sums[i].weights, i, result);
  }
  if (!slice.d_o.value) return;
  result.delta_overflows = find_deltas(slice, rows, sums, result.o) || result.o.overflows;
}

}  // namespace

QueryTile query_tile(Slice& slice, Range rows) {
  QueryTile result{.keys = keys_seen_by(slice, rows)};
  Tile tile = make_tile(slice, true, rows, {result.keys});
  forward(slice, tile, result);
  if (slice.d_o.value) query_gradients(tile, result);
  return result;
}

}  // namespace attncheck::softmax
