// What the three passes share. In each, a block owns some rows of one side, 16 for each warp, and
// streams the rows of the other side past them.
#pragma once

#include "kernels/cosine/problem.hpp"
#include "kernels/cosine/terms.hpp"
#include "kernels/device/rowwise.hpp"
#include "kernels/softmax/statistics.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::cosine {

// The queries' side is unit Q and dO; the keys' side is unit K and V.
struct Side {
  Split unit;
  Split value;
};

struct Params {
  Problem problem;
  Side queries;
  Side keys;
  RowStatistics* statistics;
  View unit_dq, unit_dk, dbias_sums;  // fp32

  ATTNCHECK_DEVICE RowStatistics& statistics_of(Row query) const {
    return statistics[(query.batch * problem.hq + query.head) * problem.tq + query.token];
  }
};

template <class P>
Params plan(const Problem& problem, Arena& arena) {
  return {.problem = problem,
          .queries = {take_split<P>(arena, problem.q), take_split<P>(arena, problem.d_o)},
          .keys = {take_split<P>(arena, problem.k), take_split<P>(arena, problem.v)},
          .statistics = arena.take<RowStatistics>(problem.q.rows()),
          .unit_dq = arena.take_like<float>(problem.dq),
          .unit_dk = arena.take_like<float>(problem.dk),
          .dbias_sums = arena.take_like<float>(problem.dbias)};
}

struct SplitParams {
  View from;
  Split to;
};

template <class P>
ATTNCHECK_KERNEL void split_kernel(const SplitParams p) {
  if (assigned_row() >= p.from.rows()) return;
  const Row row = p.from.row(assigned_row());
  for (int c = assigned_column(); c < p.from.columns(); c += kRowLanes) {
    p.to.store<P>(row, c, p.from.load(row, c));
  }
}

template <class P, int Rows>
struct SideTiles {
  SplitTile<P, Rows> unit;
  SplitTile<P, Rows> value;

  ATTNCHECK_DEVICE void fetch(const Side& from, Row first, int64_t end) {
    unit.fetch(from.unit, first, end);
    value.fetch(from.value, first, end);
  }
};

template <class P>
using Stage = SideTiles<P, P::kStreamed>;

// Calls visit(stage, token, rows) for each tile of `side` from `first` up to `end`. Copies that the
// block started before have arrived by then.
template <class P, class Visit>
ATTNCHECK_DEVICE void sweep(Stage<P> (&stages)[2], const Side& side, Row first, int64_t end,
                            Visit visit) {
  const auto prefetch = [&](int64_t token, int stage) {
    if (token < end) stages[stage].fetch(side, {first.batch, token, first.head}, end);
    cp_async_commit();
  };
  prefetch(first.token, 0);
  int stage = 0;
  for (int64_t token = first.token;; token += P::kStreamed, stage ^= 1) {
    cp_async_wait<0>();
    block_barrier();  // This stage has arrived, and no warp still reads the other.
    if (token >= end) return;
    prefetch(token + P::kStreamed, stage ^ 1);
    visit(stages[stage], token, count_below(end, token, P::kStreamed));
  }
}

// One block for each tile of each head of `like`, flattened into x, since y and z end at 65535.
template <class P, class Tiles>
void launch_sweep(Queue& queue, void (*kernel)(Params), const View& like, const Params& p) {
  static_assert(sizeof(Tiles) <= kMaxSharedBytes);
  const int64_t blocks = like.shape[0] * like.shape[2] * ceil_div(like.shape[1], P::kOwned);
  if (blocks == 0) return;
  launch(queue, kernel, {.grid = {blocks}, .threads = P::kThreads, .shared_bytes = sizeof(Tiles)},
         p);
}

// The first row that this block of such a launch owns.
template <class P>
ATTNCHECK_DEVICE Row owned_row(const View& like) {
  const int64_t tiles = ceil_div(like.shape[1], P::kOwned);
  const int64_t slice = block_index().x / tiles;
  return {.batch = slice / like.shape[2],
          .token = block_index().x % tiles * P::kOwned,
          .head = slice % like.shape[2]};
}

ATTNCHECK_DEVICE Row rows_on(Row row, int count) {
  return {row.batch, row.token + count, row.head};
}

// Sweeps the keys that the block's queries, from `first` on, can see.
template <class P, class Visit>
ATTNCHECK_DEVICE void sweep_keys(Stage<P> (&stages)[2], const Params& p, Row first, Visit visit) {
  const Problem& problem = p.problem;
  const int64_t last = smaller<int64_t>(first.token + P::kOwned, problem.tq) - 1;
  sweep<P>(stages, p.keys, {first.batch, 0, first.head / problem.heads_per_kv},
           problem.key_end(last), visit);
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::cosine
