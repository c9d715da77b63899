// The backward pass: one sweep for the queries' gradients and one for the keys', so that each sum
// has one owner and a fixed order. With unit Q and K, and delta = dO . O:
//
//   dS = P (dO V^T - delta)     dbias = dS     dQ = scale dS K     dK = scale dS^T Q    dV = P^T dO
#pragma once

#include "kernels/cosine/normalise.hpp"
#include "kernels/cosine/sweep.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::cosine {

template <class P>
struct BackwardTiles {
  SideTiles<P, P::kOwned> owned;
  Stage<P> streamed[2];
};

// Splits dO, and takes delta from the terms, as dP will be.
template <class P>
ATTNCHECK_KERNEL void upstream_kernel(const Params p) {
  const View& o = p.problem.o;
  const int columns = assigned_row() < o.rows() ? o.columns() : 0;
  const Row query = o.row(assigned_row());
  float delta = 0;
  for (int c = assigned_column(); c < columns; c += kRowLanes) {
    p.queries.value.store<P>(query, c, p.problem.d_o.load(query, c));
    delta = multiply_add(p.queries.value.load<P>(query, c), o.load(query, c), delta);
  }
  delta = sum_across<kRowLanes>(delta);
  if (columns > 0 && assigned_column() == 0) p.statistics_of(query).set_delta(delta);
}

template <class P>
struct PairGradients {
  Accumulator<P::kStreamed> p;
  Accumulator<P::kStreamed> ds;
};

// Between the warp's rows and a stage's. pair_at(cell) says which pair an element is.
template <class P, class PairAt>
ATTNCHECK_DEVICE PairGradients<P> pair_gradients(const Params& p, SideTiles<P, P::kOwned>& owned,
                                                 Stage<P>& stage, int rows, PairAt pair_at) {
  const Problem& problem = p.problem;
  PairGradients<P> tile{
      .p = dot_products<P>(owned.unit, stage.unit, {rows, problem.q.columns()}),
      .ds = dot_products<P>(owned.value, stage.value, {rows, problem.v.columns()})};
  for_each(tile.p, rows, [&](float& x, Cell cell) {
    float& ds = tile.ds.x[cell.n][cell.i];
    const Pair pair = pair_at(cell);
    const float score = problem.score(pair, x);
    if (score == -kInfinity) {
      x = ds = 0;
      return;
    }
    const RowStatistics& row = p.statistics_of(pair.query);
    x = row.probability(score);
    ds = x * (ds - row.delta);
  });
  return tile;
}

// dQ of the block's queries from `first` on, whose dS goes to the rows of dbias from `shared` on.
template <class P>
ATTNCHECK_DEVICE void query_gradients(const Params& p, Row first, Row shared) {
  auto& tiles = shared_memory<BackwardTiles<P>>();
  const Problem& problem = p.problem;
  const int d = problem.dq.columns();
  const Row own = rows_on(first, warp_index() * kPiece);
  tiles.owned.fetch(p.queries, first, problem.tq);
  Accumulator<kMaxHeadDim> dq;
  sweep_keys<P>(tiles.streamed, p, first, [&](Stage<P>& stage, int64_t key, int keys) {
    if (own.token >= problem.tq) return;
    auto tile = pair_gradients<P>(p, tiles.owned, stage, keys, [&](Cell cell) {
      return Pair{rows_on(own, cell.row), key + cell.column};
    });
    add_weighted<P>(dq, tile.ds, stage.unit, {keys, d});
    if (!problem.dbias.present()) return;
    write_tile<float>(p.dbias_sums, {shared.batch, own.token, shared.head}, static_cast<int>(key),
                      tile.ds, [](float* sum, float x) { *sum += x; });
  });
  write_tile<float>(p.unit_dq, own, 0, dq, [&](float* at, float x) { *at = x * problem.scale; });
}

// Whose rows the blocks of the queries' sweep own.
ATTNCHECK_ANYWHERE const View& query_owners(const Problem& problem) {
  return problem.dbias.present() ? problem.dbias : problem.q;
}

// A block takes in turn all the sequences or heads that add to its rows of dbias.
template <class P>
ATTNCHECK_KERNEL void queries_kernel(const Params p) {
  const View& owners = query_owners(p.problem);
  const Row shared = owned_row<P>(owners);
  for (int64_t batch = shared.batch; batch < p.problem.batch; batch += owners.shape[0]) {
    for (int64_t head = shared.head; head < p.problem.hq; head += owners.shape[2]) {
      query_gradients<P>(p, {batch, shared.token, head}, shared);
    }
  }
}

// A block takes in turn all the query heads that read its keys.
template <class P>
ATTNCHECK_KERNEL void keys_kernel(const Params p) {
  auto& tiles = shared_memory<BackwardTiles<P>>();
  const Problem& problem = p.problem;
  const Row first = owned_row<P>(problem.k);
  const Row own = rows_on(first, warp_index() * kPiece);
  tiles.owned.fetch(p.keys, first, problem.tk);
  Accumulator<kMaxHeadDim> dk;
  Accumulator<kMaxHeadDim> dv;
  for (int64_t i = 0; i < problem.heads_per_kv; ++i) {
    const Row start{.batch = first.batch,
                    .token = problem.query_begin(first.token),
                    .head = first.head * problem.heads_per_kv + i};
    const auto visit = [&](Stage<P>& stage, int64_t query, int queries) {
      if (own.token >= problem.tk) return;
      const auto tile = pair_gradients<P>(p, tiles.owned, stage, queries, [&](Cell cell) {
        return Pair{{start.batch, query + cell.column, start.head}, own.token + cell.row};
      });
      add_weighted<P>(dv, tile.p, stage.value, {queries, problem.dv.columns()});
      add_weighted<P>(dk, tile.ds, stage.unit, {queries, problem.dk.columns()});
    };
    sweep<P>(tiles.streamed, p.queries, start, problem.tq, visit);
  }
  write_tile<float>(p.unit_dk, own, 0, dk, [&](float* at, float x) { *at = x * problem.scale; });
  store_tile(problem.dv, own, 0, dv);
}

static ATTNCHECK_KERNEL void clear_dbias_kernel(const View sums) {
  if (assigned_row() >= sums.rows()) return;
  const Row row = sums.row(assigned_row());
  for (int c = assigned_column(); c < sums.columns(); c += kRowLanes) sums.store(row, c, 0);
}

static ATTNCHECK_KERNEL void round_dbias_kernel(const PackParams p) {
  if (assigned_row() >= p.to.rows()) return;
  const Row row = p.to.row(assigned_row());
  for (int c = assigned_column(); c < p.to.columns(); c += kRowLanes) {
    p.to.store(row, c, p.from.load(row, c));
  }
}

// A gradient that is not wanted has no rows and no columns, so nothing is written for it.
template <class P>
void run_backward(Queue& queue, const Params& p) {
  const Problem& problem = p.problem;
  launch_rowwise(queue, upstream_kernel<P>, problem.d_o.rows(), p);
  if (problem.dq.present() || problem.dbias.present()) {
    launch_rowwise(queue, clear_dbias_kernel, problem.dbias.rows(), p.dbias_sums);
    launch_sweep<P, BackwardTiles<P>>(queue, queries_kernel<P>, query_owners(problem), p);
    launch_rowwise(queue, round_dbias_kernel, problem.dbias.rows(), {p.dbias_sums, problem.dbias});
    finish_gradient(queue, {problem.q, p.unit_dq, problem.dq, problem.groups});
  }
  if (problem.dk.present() || problem.dv.present()) {
    launch_sweep<P, BackwardTiles<P>>(queue, keys_kernel<P>, problem.k, p);
    finish_gradient(queue, {problem.k, p.unit_dk, problem.dk, problem.groups});
  }
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::cosine
