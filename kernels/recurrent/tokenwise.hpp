// The kernels around the recurrence: an operator's steps for each token, and its gradients' sums.
#pragma once

#include "kernels/recurrent/adjoint.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace linear::recurrent {

inline constexpr int kThreads = 64;

ATTNCHECK_DEVICE int64_t assigned_item() { return block_index().x * kThreads + thread_index(); }

template <class Params>
void launch_items(Queue& queue, void (*kernel)(Params), int64_t items, const Params& params) {
  if (items == 0) return;
  launch(queue, kernel, {.grid = {ceil_div(items, kThreads)}, .threads = kThreads}, params);
}

// One head of one token: its row of the tensors, and the number of its vectors.
struct Token {
  Row row;
  int64_t n;
};

// An operator is a struct with a `scan` and these steps, of which the first four take a Token:
//
//   feed      makes the scan's vectors from the inputs
//   emit      makes the output from the scan's o
//   seed      makes the scan's do from the upstream gradient
//   collect   turns the scan's gradients into those of the inputs, or into terms of their sums
//   reduce    launches those sums
enum class Step { kFeed, kEmit, kSeed, kCollect };

template <class Operator>
struct StepParams {
  Operator op;
  Step step;
};

template <class Operator>
ATTNCHECK_KERNEL void step_kernel(const StepParams<Operator> p) {
  const Scan& s = p.op.scan;
  const int64_t n = assigned_item();
  if (n >= s.tokens()) return;
  const Token token{p.op.o.row(n), n};
  if (token.row.token >= s.sequences.used(token.row.batch)) return;
  if (p.step == Step::kFeed) p.op.feed(token);
  if (p.step == Step::kEmit) p.op.emit(token);
  if (p.step == Step::kSeed) p.op.seed(token);
  if (p.step == Step::kCollect) p.op.collect(token);
}

template <class Operator>
void launch_step(Queue& queue, const Operator& op, Step step) {
  launch_items(queue, step_kernel<Operator>, op.scan.tokens(), {op, step});
}

template <class Operator>
void run_forward(Queue& queue, const Operator& op) {
  launch_step(queue, op, Step::kFeed);
  launch_scan(queue, scan_kernel, op.scan.tiles, op.scan);
  launch_step(queue, op, Step::kEmit);
}

template <class Operator>
void run_backward(Queue& queue, const Operator& op) {
  launch_step(queue, op, Step::kSeed);
  if (op.scan.crew > 1) launch_scan(queue, carry_kernel, op.scan.tiles, op.scan);
  launch_scan(queue, adjoint_kernel, op.scan.crew, op.scan);
  launch_step(queue, op, Step::kCollect);
  op.reduce(queue);
}

struct SumParams {
  Sequences sequences;
  int64_t heads;  // of the terms
  Vectors terms;
  View to;
};

// A thread for each row of `to`, whose heads each serve a group of the terms' heads.
static ATTNCHECK_KERNEL void sum_groups_kernel(const SumParams p) {
  if (assigned_item() >= p.to.rows()) return;
  const Row row = p.to.row(assigned_item());
  if (row.token >= p.sequences.used(row.batch)) return;
  const int64_t group = p.heads / p.to.shape[2];
  const int64_t first = assigned_item() * group;
  for (int i = 0; i < p.to.columns(); ++i) {
    p.to.store(row, i,
               sum_of(static_cast<int>(group), [&](int h) { return p.terms[first + h][i]; }));
  }
}

// A thread for each element of `to`, a [1, 1, h, d] parameter's gradient.
static ATTNCHECK_KERNEL void sum_tokens_kernel(const SumParams p) {
  const int64_t head = assigned_item() / p.to.columns();
  const auto column = static_cast<int>(assigned_item() % p.to.columns());
  if (head >= p.heads) return;
  float sum = 0;
  for (int64_t batch = 0; batch < p.sequences.batches; ++batch) {
    const int64_t first = batch * p.sequences.tokens;
    sum += sum_of(static_cast<int>(p.sequences.used(batch)),
                  [&](int t) { return p.terms[(first + t) * p.heads + head][column]; });
  }
  p.to.store({.head = head}, column, sum);
}

// Both do nothing for a gradient that is absent.
inline void sum_groups(Queue& queue, const Scan& s, const Vectors& terms, const View& to) {
  launch_items(queue, sum_groups_kernel, to.rows(), {s.sequences, s.heads, terms, to});
}

inline void sum_tokens(Queue& queue, const Sequences& over, const Vectors& terms, const View& to) {
  launch_items(queue, sum_tokens_kernel, to.shape[2] * to.shape[3], {over, to.shape[2], terms, to});
}

// Room for each token's term of a parameter's gradient, where that is wanted.
inline Vectors take_terms(Arena& arena, const Scan& s, const Variable& parameter) {
  return take_vectors(arena, s.tokens(), parameter.gradient.columns());
}

}  // namespace linear::recurrent
}  // namespace attncheck::inline ATTNCHECK_TARGET
