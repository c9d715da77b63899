// The backward pass along a query's line or a key's, step for step as in tiling/backward.cpp.
#pragma once

#include "reference/softmax/gpu/sums.hpp"

namespace attncheck::softmax::gpu {

// Sets the terms of dQ or dK in `ds`. Those in `p` become the terms of dV along a key, and the
// weights of the mean key along a query.
__global__ void find_score_gradients(const __grid_constant__ Batch batch) {
  const Line line(batch);
  if (!line.exists()) return;
  const Rules& rules = batch.rules;
  const Head& head = line.head;
  const Pairs pairs(line);
  const Terms p = line.own(batch.p);
  const Terms ds = line.own(batch.ds);
  const auto state = [&](int j) -> const QueryState<double>& { return head.states[line.query(j)]; };

  const ExponentError exponent_error(rules.numerics);
  const Rounding of_p =
      round_line(line.length, p.ties, rules.weights, rules.truncation, [&](int j) {
        p.set(j, recomputed_weight(pairs.score(j).score, state(j), exponent_error,
                                   state(j).wide != 0));
        return p[j];
      });
  const auto weight = [&](int j) {
    constexpr Format kAccumulator = kFp32;
    return fixed_shift(of_p(j, p[j]), underflow_step(kAccumulator) * state(j).underflow);
  };
  // A scale of 0 or a softcap hides dS from the check of its rounding, and a kernel may round dS
  // first.
  double unscaled = 0;
  const Rounding of_ds =
      round_line(line.length, ds.ties, rules.score_gradients, rules.truncation, [&](int j) {
        const Scalar w = weight(j), dp = pairs.dp(j), delta = state(j).delta;
        Scalar x = score_gradient(w, dp, delta, rules.scale, batch.along_query);
        if (rules.softcap > 0) {
          x = through_softcap(x, pairs.score(j).slope, p.value[j], delta, rules.scale);
        }
        if (rules.scale == 0 || rules.softcap > 0) {
          unscaled = max(unscaled, size_of(score_gradient(w, dp, delta, 1, false)));
        }
        ds.set(j, x);
        return x;
      });

  const auto weight_ties = [&](int j) { return max(pairs.qk.copies(j), double(p.ties[j])); };
  const auto overflows = [](const Tally<double>& tally, const Factor& b, double scale) {
    return sum_overflows(tally.size + tally.systematic, b, scale);
  };
  const Factor& across = batch.along_query ? head.k : head.q;
  const bool weights_overflow = pairs.qk.overflows() || of_p.overflows;
  Notes notes{};
  notes.of_p.shared = notes.of_ds.shared = pairs.qk.shared();
  notes.of_ds.tally = set_terms(line, ds, across, [&](int j) {
    return Term{of_ds(j, ds[j]), max(weight_ties(j), max(pairs.dov.copies(j), double(ds.ties[j])))};
  });
  notes.of_ds.overflows = weights_overflow || of_ds.overflows || pairs.dov.overflows() ||
                          block_max(unscaled) > rules.weights.max ||
                          overflows(notes.of_ds.tally, across, rules.scale);
  if (!batch.along_query) {
    notes.of_p.tally = set_terms(line, p, head.d_o, [&](int j) {
      return Term{line.after_dropout(j, weight(j)), weight_ties(j)};
    });
    notes.of_p.overflows = weights_overflow || overflows(notes.of_p.tally, head.d_o, 1);
    notes.common = max_over(line.length, 0, [&](int j) { return state(j).common_error(); });
  } else if (rules.softcap > 0) {
    each(line.length, [&](int j) { p.value[j] *= pairs.score(j).slope.value; });
  }
  if (threadIdx.x == 0) line.notes() = notes;
}

// Writes dQ, and the query's term of dsinks.
__global__ void finish_query_gradient(const __grid_constant__ Batch batch) {
  const Line line(batch);
  if (!line.exists()) return;
  const Rules& rules = batch.rules;
  const Head& head = line.head;
  const QueryState<double>& query = head.states[line.row];
  RowFacts facts = add_parts(
      line, line.notes().of_ds, head.k, Partials::none, head.dq, [&](int c, const Scalar& dq) {
        const double mean_key = sum_of_stretches(line, batch.mean_key, c);
        return query_gradient(dq, mean_key * delta_shift(query, rules.scale), query);
      });
  if (threadIdx.x != 0) return;
  facts.overflows |= head.o.rows[line.row].delta_overflows;
  head.dq.rows[line.row] = facts;
  const Scalar score = sink(head.queries[line.row].sink, rules.sink_variance);
  const Scalar weight = recomputed_weight(score, query, ExponentError(rules.numerics), true);
  head.dsinks[line.row] = parameter_gradient(weight, {}, query, rules.weights);
}

// Writes dV, or else dK.
__global__ void finish_key_gradient(const __grid_constant__ Batch batch, bool of_v) {
  const Line line(batch);
  if (!line.exists()) return;
  const Head& head = line.head;
  const Notes& notes = line.notes();
  const Output& output = of_v ? head.dv : head.dk;
  const RowFacts facts = add_parts(
      line, of_v ? notes.of_p : notes.of_ds, of_v ? head.d_o : head.q, Partials::each_range, output,
      [&](int, const Scalar& sum) { return key_gradient(sum, notes.common); });
  if (threadIdx.x == 0) output.rows[line.row] = facts;
}

}  // namespace attncheck::softmax::gpu
