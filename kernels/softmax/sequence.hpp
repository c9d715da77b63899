// One sequence of a call: where its tokens lie, and which keys its window lets a query see.
//
// A kernel narrows its tensors to a sequence, and then works as on a dense batch of one.
#pragma once

#include "kernels/softmax/options.hpp"
#include "kernels/softmax/statistics.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::training {

// A sequence's queries, or keys, within their tensors.
struct Span {
  int64_t batch;
  int64_t first;
  int64_t length;
};

ATTNCHECK_DEVICE Span span_of(const Lengths& lengths, int64_t sequence) {
  if (lengths.offsets.present()) {
    const int64_t first = *lengths.offsets.address<int32_t>({sequence, 0, 0});
    const int64_t end = *lengths.offsets.address<int32_t>({sequence + 1, 0, 0});
    return {.batch = 0, .first = first, .length = end - first};
  }
  if (!lengths.used.present()) return {.batch = sequence, .first = 0, .length = lengths.most};
  return {
      .batch = sequence, .first = 0, .length = *lengths.used.address<int32_t>({sequence, 0, 0})};
}

// Batch 0 of the result is the span.
ATTNCHECK_DEVICE View narrowed(View view, Span span) {
  const int64_t elements = view.offset({span.batch, span.first, 0}, 0);
  view.data = static_cast<char*>(view.data) + elements * (view.element == Element::kFloat ? 4 : 2);
  view.shape[0] = 1;
  view.shape[1] = span.length;
  return view;
}

struct Sequence {
  const Options& options;
  int64_t index;
  Span queries, keys;
  int64_t position;  // of query 0 among the keys

  // The window's right side. Its left side follows.
  ATTNCHECK_DEVICE Mask mask() const {
    return {.tq = queries.length, .tk = keys.length, .diagonal = position + options.right};
  }

  // The first key that `query` sees, unless it sees none.
  ATTNCHECK_DEVICE int64_t key_begin(int64_t query) const {
    return larger<int64_t>(0, query + position - options.left);
  }

  // One past the last query that sees `key`.
  ATTNCHECK_DEVICE int64_t query_end(int64_t key) const {
    return larger<int64_t>(0, smaller(queries.length, key - position + options.left + 1));
  }
};

ATTNCHECK_DEVICE Sequence sequence_of(const Options& options, int64_t index) {
  const Span queries = span_of(options.queries, index);
  const Span keys = span_of(options.keys, index);
  return {.options = options,
          .index = index,
          .queries = queries,
          .keys = keys,
          .position = options.top_left ? 0 : keys.length - queries.length};
}

// The sequence's statistics are [hq, its length], and start at its first query's slot.
ATTNCHECK_DEVICE int64_t first_statistic(const Problem& whole, const Sequence& sequence) {
  return (sequence.queries.batch * whole.q.shape[1] + sequence.queries.first) * whole.hq;
}

// Params has the call's `problem`, its packed operands, and `statistics`.
template <class Params>
ATTNCHECK_DEVICE Params narrowed_operands(Params p, const Sequence& sequence) {
  p.statistics += first_statistic(p.problem, sequence);
  p.q = narrowed(p.q, sequence.queries);
  p.k = narrowed(p.k, sequence.keys);
  p.v = narrowed(p.v, sequence.keys);
  p.d_o = narrowed(p.d_o, sequence.queries);
  p.problem.o = narrowed(p.problem.o, sequence.queries);
  p.problem.lse = narrowed(p.problem.lse, sequence.queries);
  p.problem.dq = narrowed(p.problem.dq, sequence.queries);
  p.problem.dk = narrowed(p.problem.dk, sequence.keys);
  p.problem.dv = narrowed(p.problem.dv, sequence.keys);
  p.problem.mask = sequence.mask();
  return p;
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::training
