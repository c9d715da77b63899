// The forward pass: O = softmax(scale Q K^T + bias) V on unit Q and K. It keeps a running maximum,
// since a fixed shift overflows with many groups and underflows at a large scale.
#pragma once

#include "kernels/cosine/normalise.hpp"
#include "kernels/cosine/sweep.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::cosine {

template <class P>
struct ForwardTiles {
  SplitTile<P, P::kOwned> q;
  Stage<P> keys[2];
};

template <class P>
ATTNCHECK_KERNEL void forward_kernel(const Params p) {
  auto& tiles = shared_memory<ForwardTiles<P>>();
  const Problem& problem = p.problem;
  const int dv = problem.v.columns();
  const Row first = owned_row<P>(problem.q);
  const Row own = rows_on(first, warp_index() * kPiece);
  tiles.q.fetch(p.queries.unit, first, problem.tq);

  OnlineSoftmax softmax[2];  // Each lane keeps its own part of a row's sum.
  Accumulator<kMaxHeadDim> o;
  sweep_keys<P>(tiles.keys, p, first, [&](Stage<P>& stage, int64_t key, int keys) {
    if (own.token >= problem.tq) return;
    auto s = dot_products<P>(tiles.q, stage.unit, {keys, problem.q.columns()});
    float top[2] = {-kInfinity, -kInfinity};
    for_each(s, keys, [&](float& x, Cell cell) {
      x = problem.score({rows_on(own, cell.row), key + cell.column}, x);
      top[cell.half] = larger(top[cell.half], x);
    });
    float fade[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) fade[i] = softmax[i].raise_max(max_across<kQuad>(top[i]));
    for_each(o, dv, [&](float& x, Cell cell) { x *= fade[cell.half]; });
    for_each(s, keys, [&](float& x, Cell cell) {
      x = softmax[cell.half].weight(x);
      softmax[cell.half].sum += x;
    });
    add_weighted<P>(o, s, stage.value, {keys, dv});
  });
  if (own.token >= problem.tq) return;

  float inverse[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    softmax[i].sum = sum_across<kQuad>(softmax[i].sum);
    inverse[i] = softmax[i].inverse_sum();
    const Row query = rows_on(own, lane_index() / kQuad + 8 * i);
    if (lane_index() % kQuad != 0 || query.token >= problem.tq) continue;
    p.statistics_of(query).shift = softmax[i].shift();
    p.statistics_of(query).inverse_sum = inverse[i];
  }
  for_each(o, dv, [&](float& x, Cell cell) { x *= inverse[cell.half]; });
  store_tile(problem.o, own, 0, o);
}

template <class P>
void run_forward(Queue& queue, const Params& p) {
  const Problem& problem = p.problem;
  normalise<P>(queue, {problem.q, p.queries.unit, problem.groups});
  normalise<P>(queue, {problem.k, p.keys.unit, problem.groups});
  launch_rowwise(queue, split_kernel<P>, problem.v.rows(), {problem.v, p.keys.value});
  launch_sweep<P, ForwardTiles<P>>(queue, forward_kernel<P>, problem.q, p);
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::cosine
