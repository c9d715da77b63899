// The start of a backward pass with options: each sequence's deltas, and from them dsinks.
#pragma once

#include "kernels/softmax/sequence.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::training {

struct DeltasParams {
  DeltaParams whole;
  Options options;
};

// Rows count [sequences, the most queries, hq].
template <class T>
ATTNCHECK_KERNEL void deltas_kernel(const DeltasParams p) {
  const int64_t rows = p.options.queries.most * p.whole.problem.hq;
  const int64_t index = smaller(assigned_row() / rows, p.options.sequences - 1);
  const Sequence sequence = sequence_of(p.options, index);
  DeltaParams own = p.whole;
  own.statistics += first_statistic(own.problem, sequence);
  own.problem.mask = sequence.mask();
  own.o = narrowed(own.o, sequence.queries);
  own.d_o = narrowed(own.d_o, sequence.queries);
  store_delta<T>(own, assigned_row() - index * rows);
}

// A sink's dP is 0, so dsinks = -sum of P delta over a head's queries. One warp takes each head.
template <int Lanes>
ATTNCHECK_KERNEL void dsinks_kernel(const DeltasParams p) {
  const int64_t head = block_index().x;
  const float sink = p.options.sinks.load({head, 0, 0}, 0);
  float sum = 0;
  for (int64_t index = 0; index < p.options.sequences; ++index) {
    const Sequence sequence = sequence_of(p.options, index);
    const int64_t queries = sequence.queries.length;
    const RowStatistics* rows =
        p.whole.statistics + first_statistic(p.whole.problem, sequence) + head * queries;
    for (int64_t i = lane_index(); i < queries; i += Lanes) {
      sum = multiply_add(-rows[i].probability(sink), rows[i].delta, sum);
    }
  }
  sum = sum_across<Lanes>(sum);
  if (lane_index() == 0) p.options.dsinks.store({head, 0, 0}, 0, sum);
}

// T is the element type of `whole.d_o`.
template <class T>
void find_deltas_and_dsinks(Queue& queue, const DeltaParams& whole, const Options& options) {
  const DeltasParams p{.whole = whole, .options = options};
  const int64_t heads = whole.problem.hq;
  launch_rowwise(queue, deltas_kernel<T>, options.sequences * options.queries.most * heads, p);
  if (options.dsinks.present()) launch(queue, dsinks_kernel<kWarpSize>, {.grid = {heads}}, p);
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::training
