// The forward pass along a query's line, step for step as in tiling/weights.cpp and forward.cpp.
#pragma once

#include "reference/softmax/gpu/sums.hpp"

namespace attncheck::softmax::gpu {

// Replaces `count` scores, which are past the linear limit, by their weights. Returns how far the
// LSE can move.
template <class Reach, class Weight>
__device__ double set_wide_weights(const Planes& x, int64_t count, const QueryState<double>& query,
                                   Reach reach_of, Weight weight_of) {
  const auto log_weight = [&](int j) { return x.value[j] - query.top - query.log_sum; };
  const auto seen = [&](int j, double y) { return x.value[j] > -kInfinity ? y : 0; };
  const double highest =
      max_over(count, -kInfinity, [&](int j) { return log_weight(j) + reach_of(j); });
  const double shift = highest + std::log(sum_over(count, [&](int j) {
                         return seen(j, bounded_exp(log_weight(j) + reach_of(j) - highest));
                       }));
  const double top = -max_over(
      count, -kInfinity, [&](int j) { return x.value[j] == query.top ? -double(j) : -kInfinity; });
  const double of_others = sum_over(count, [&](int j) {
    const double error = seen(j, wide_weight_error(log_weight(j), reach_of(j), shift));
    x.set(j, {.value = weight_of(j), .systematic = error});
    return j == top ? 0 : error;
  });
  each(count, [&](int j) {
    if (j == top) x.systematic[j] = top_weight_error(x.systematic[j], of_others);
  });
  return shift;
}

// Writes the line of P = softmax(S) to `x`, and the sink's weight after it.
__device__ inline QueryState<double> softmax_line(const Pairs& pairs, const Planes& x) {
  const Line& line = pairs.line;
  const int64_t count = line.length + 1;
  double terms = 0;
  const double top = max_over(count, -kInfinity, [&](int j) {
    x.set(j, j < line.length ? pairs.score(j).score
                             : sink(line.head.queries[line.row].sink, line.rules.sink_variance));
    terms += double(x.value[j] > -kInfinity);
    return x.value[j];
  });
  QueryState<double> query{.lse = {.value = -kInfinity}, .bend = 1, .terms = block_sum(terms)};
  if (query.terms == 0) {
    each(count, [&](int j) { x.set(j, {}); });
    return query;
  }

  const ExponentError exponent_error(line.rules.numerics);
  const auto reach_of = [&](int j) {
    return counted_reach(x.value[j], top, exponent_error(x[j], top));
  };
  const auto unnormalised = [&](int j) {
    return x.value[j] > -kInfinity ? exp(max(x.value[j] - top, kLowestLog)) : 0;
  };
  const double sum = sum_over(count, unnormalised);
  const auto weight_of = [&, share = 1 / sum](int j) { return share * unnormalised(j); };
  query.top = top;
  query.log_sum = std::log(sum);
  query.lse.value = top + query.log_sum;
  if (const double farthest = max_over(count, 0, reach_of); farthest >= kLinearLimit) {
    query.wide = 1;
    query.lse.systematic = set_wide_weights(x, count, query, reach_of, weight_of);
  } else {
    query.bend = bend_of(farthest);
    query.lse.systematic = sum_over(count, [&](int j) {
      x.set(j, linear_weight(weight_of(j), exponent_error(x[j], top), query.bend));
      return x.systematic[j];
    });
  }
  __syncthreads();
  query.sink = x[line.length];
  return query;
}

// Sets the terms of O = P V.
__global__ void find_weights(const __grid_constant__ Batch batch) {
  const Line line(batch);
  if (!line.exists()) return;
  const Rules& rules = batch.rules;
  const Pairs pairs(line);
  const Terms p = line.own(batch.p);
  QueryState<double> query = softmax_line(pairs, p);
  Format format = rules.weights;
  if (rules.numerics.fp8_weights) format.min_normal = fp8_weight_floor(format, query);
  if (rules.fixed_shift > -kInfinity) {
    query.underflow = underflow_factor(rules.fixed_shift, query.lse.value);
  }
  const double underflow = underflow_step(rules.weights) * query.underflow;
  const Rounding rounding =
      round_line(line.length, p.ties, format, rules.truncation, [&](int j) { return p[j]; });

  const bool shared = pairs.qk.shared() > 0 || rules.numerics.scores;
  Notes notes{};
  notes.of_p.tally = set_terms(line, p, line.head.v, [&](int j) {
    const Scalar weight = fixed_shift(rounding(j, p[j]), underflow);
    const double ties = max(pairs.qk.copies(j), double(p.ties[j]));
    notes.weights.add(p.variance[j], weight, ties, shared);
    if (rules.backward) notes.delta.add_key(weight, ties, pairs.dp(j));
    return Term{line.after_dropout(j, weight), ties};
  });
  notes.of_p.overflows = pairs.qk.overflows();
  notes.weights = block_sum(notes.weights);
  notes.delta = block_sum(notes.delta);
  if (threadIdx.x != 0) return;
  line.notes() = notes;
  line.head.states[line.row] = query;
}

// Finds Δ = Σ dO O. Returns whether the stored O can overflow.
__device__ inline bool find_delta(const Line& line, QueryState<double>& query) {
  const Head& head = line.head;
  const int64_t width = head.v.width;
  const Planes o = head.o.row(line.row);
  const double* d_o = head.d_o.value + line.row * head.d_o.stride;
  query.delta.value = sum_over(width, [&](int c) { return d_o[c] * o.value[c]; });
  int32_t* ties =
      line.batch.channel_ties + (line.tile.before.lines + line.index) * line.batch.width;
  const auto exact = [&](int c) { return Scalar{.value = o.value[c]}; };
  const Rounding storing = round_line(width, ties, line.rules.stored, 0, exact);
  DeltaErrors<double> errors = threadIdx.x == 0 ? line.notes().delta : DeltaErrors<double>{};
  const double largest = max_over(width, 0, [&](int c) {
    errors.add_channel(o[c], storing(c, exact(c)), ties[c], d_o[c]);
    return size_of(o[c]);
  });
  query.delta = delta_of(query, block_sum(errors), double(width), line.rules.numerics.step);
  const double d_lse = head.queries[line.row].d_lse;
  if (d_lse != 0) query.delta = through_lse(query.delta, d_lse);
  return largest > line.rules.stored.max;
}

// Writes O and the LSE, and completes the query's state.
__global__ void finish_output(const __grid_constant__ Batch batch) {
  const Line line(batch);
  if (!line.exists()) return;
  const Head& head = line.head;
  const Notes& notes = line.notes();
  const Numerics& numerics = batch.rules.numerics;
  QueryState<double> query = head.states[line.row];
  const bool sees = query.terms > 0;
  const Normalised normalised =
      sees ? normalise(query, notes.weights, numerics) : Normalised{.lse = query.lse};
  RowFacts facts = add_parts(
      line, notes.of_p, head.v, Partials::anywhere, head.o,
      [&](int, const Scalar& o) { return sees ? with_relative(o, o.value, normalised.error) : o; });
  facts.overflows |= sees && unnormalised_overflows(query, head.v.largest, numerics);
  facts.delta_overflows = batch.rules.backward && (find_delta(line, query) || facts.overflows);
  if (threadIdx.x != 0) return;
  head.o.rows[line.row] = facts;
  head.lse.row(line.row).set(0, normalised.lse);
  head.lse.rows[line.row] = {.coherence = 1, .overflows = notes.of_p.overflows};
  head.states[line.row] = query;
}

}  // namespace attncheck::softmax::gpu
