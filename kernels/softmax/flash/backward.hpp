// The flash backward pass: a block owns 64 keys, 16 for each warp, and streams past them the
// queries of every head in their group.
//
//   P^T = exp(scale K Q^T - lse)         dV += P^T dO
//   dS^T = P^T (V dO^T - delta)          dK += scale dS^T Q          dQ += scale dS K
#pragma once

#include "kernels/softmax/flash/options.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::flash {

template <class T, int D>
struct BackwardTiles {
  static constexpr int kQueries = D <= 64 ? 64 : 4096 / D;
  // dK and dV live in registers, which hold 128 columns of each. Wider heads take two blocks.
  static constexpr int kSlice = D <= 128 ? D : 128;

  SharedTile<T, kBlockRows, D> k;
  SharedTile<T, kBlockRows, D> v;
  SharedTile<T, kQueries, D> q[2];
  SharedTile<T, kQueries, D> d_o[2];
  SharedTile<T, kBlockRows, kQueries> ds;  // dS^T
};

// A block's share of the work.
struct Share {
  Row key;     // the first of its current key tile
  int column;  // the first of its slice of dQ, dK and dV
  int64_t dq_copy;
};

// Turns K Q^T into P^T, with 0 for hidden pairs and for padding of either kind.
template <int Queries>
ATTNCHECK_DEVICE void recompute_probabilities(Accumulator<Queries>& s, const Problem& problem,
                                              const RowStatistics* statistics, int64_t first_key,
                                              int64_t first_query, int queries) {
  const auto hidden_from = [&](int64_t key) {
    if (key >= problem.mask.tk) return queries;
    return count_below(problem.mask.query_begin(key), first_query, queries);
  };
  const int64_t key = first_key + lane_index() / kQuad;
  const int hidden[2] = {hidden_from(key), hidden_from(key + 8)};
  for_each(s, queries, [&](float& x, Cell cell) {
    const bool visible = cell.column >= hidden[cell.half] && cell.column < queries;
    x = visible ? statistics[cell.column].probability(rounded_product(x, problem.scale)) : 0;
  });
}

// Turns dP^T into dS^T.
template <int Queries>
ATTNCHECK_DEVICE void score_gradients(Accumulator<Queries>& dp, const Accumulator<Queries>& p,
                                      const RowStatistics* statistics, int queries) {
  for_each(dp, queries, [&](float& x, Cell cell) {
    x = cell.column < queries ? p.x[cell.n][cell.i] * (x - statistics[cell.column].delta) : 0;
  });
}

// dQ += dS K, where `used` is the extent of dS^T. The warps share out the result in strips of
// 16x32, and an element falls to the same thread for every key tile.
template <class T, int D>
ATTNCHECK_DEVICE void add_dq(const Params& p, BackwardTiles<T, D>& tiles, const Share& share,
                             Row query, Extent used) {
  constexpr int kStrip = 32;
  constexpr int kPieces = BackwardTiles<T, D>::kQueries / kPiece;
  constexpr int kStrips = kPieces * BackwardTiles<T, D>::kSlice / kStrip;
  for (int strip = warp_index(); strip < kStrips; strip += kWarps) {
    const int row = strip % kPieces * kPiece;
    const int column = share.column + strip / kPieces * kStrip;
    const int columns = count_below(p.problem.head_dim, column, kStrip);
    if (row >= used.columns || columns == 0) continue;
    Accumulator<kStrip> dq;
    add_product(dq, load_transposed(tiles.ds, row, used.rows), tiles.k, column,
                {used.rows, columns});
    const Row first{share.dq_copy * p.problem.batch + query.batch, query.token + row, query.head};
    write_tile<float>(p.dq_sums, first, column, dq, [](float* at, float x) { atomic_add(at, x); });
  }
}

// S is Dense, or the Sequence to which `p` is narrowed.
template <class T, int D, class S>
ATTNCHECK_DEVICE void process_key_tile(const Params& p, const S& sequence, const Share& share) {
  constexpr int kQueries = BackwardTiles<T, D>::kQueries;
  constexpr int kSlice = BackwardTiles<T, D>::kSlice;
  auto& tiles = shared_memory<BackwardTiles<T, D>>();
  const Problem& problem = p.problem;
  const Mask& mask = problem.mask;
  const Row key = share.key;
  const int warp_row = warp_index() * kPiece;
  const int dk_columns = count_below(problem.dk.columns(), share.column, kSlice);
  const int dv_columns = count_below(problem.dv.columns(), share.column, kSlice);

  // Query tiles start at multiples of their size, whatever the key tile.
  const int64_t query_begin = mask.query_begin(key.token);
  int64_t query_end = mask.tq;
  if constexpr (kHasOptions<S>) query_end = sequence.query_end(key.token + kBlockRows - 1);
  const int64_t first_query = query_begin / kQueries * kQueries;
  const int64_t head_end = (key.head + 1) * problem.group;
  const auto after = [&](Row query) {
    return query.token + kQueries < query_end ? Row{query.batch, query.token + kQueries, query.head}
                                              : Row{query.batch, first_query, query.head + 1};
  };
  const auto prefetch = [&](Row query, int stage) {
    const int queries = count_below(mask.tq, query.token, kQueries);
    load_async<kThreads>(tiles.q[stage], p.q, query, queries);
    load_async<kThreads>(tiles.d_o[stage], p.d_o, query, queries);
    cp_async_commit();
  };

  Row query{key.batch, first_query, query_begin < query_end ? key.head * problem.group : head_end};
  if (query.head < head_end) {
    const int keys = count_below(mask.tk, key.token, kBlockRows);
    load_async<kThreads>(tiles.k, p.k, key, keys);
    load_async<kThreads>(tiles.v, p.v, key, keys);
    prefetch(query, 0);
  }

  Accumulator<kSlice> dk;
  Accumulator<kSlice> dv;
  for (int stage = 0; query.head < head_end; query = after(query), stage ^= 1) {
    cp_async_wait<0>();
    block_barrier();  // This stage has arrived, and no warp still reads the other, or dS.
    if (after(query).head < head_end) prefetch(after(query), stage ^ 1);

    const int queries = count_below(mask.tq, query.token, kQueries);
    const int keys = count_below(mask.key_end(query.token + queries - 1), key.token, kBlockRows);
    if (warp_row < keys) {
      const auto find_dp = [&] {
        return product_transposed(tiles.v, warp_row, tiles.d_o[stage],
                                  {queries, problem.value_dim});
      };
      auto s = product_transposed(tiles.k, warp_row, tiles.q[stage], {queries, problem.head_dim});
      const RowStatistics* statistics = p.statistics + statistics_index(problem, query);
      Accumulator<kQueries> dp;
      if constexpr (kHasOptions<S>) {
        dp = find_dp();
        differentiate_tile(s, dp, p, sequence, {query.head, query.token, key.token + warp_row},
                           queries);
      } else {
        recompute_probabilities(s, problem, statistics, key.token + warp_row, query.token, queries);
      }
      add_product(dv, round_to_operand<T>(s, queries), tiles.d_o[stage], share.column,
                  {queries, dv_columns});
      if (problem.dq.present() || problem.dk.present()) {
        if constexpr (!kHasOptions<S>) {
          dp = find_dp();
          score_gradients(dp, s, statistics, queries);
        }
        const auto ds = round_to_operand<T>(dp, queries);
        add_product(dk, ds, tiles.q[stage], share.column, {queries, dk_columns});
        if (problem.dq.present()) store_operand(tiles.ds, warp_row, ds, queries);
      }
    }
    if (problem.dq.present()) {
      block_barrier();  // dS is whole.
      add_dq(p, tiles, share, query, {keys, queries});
    }
  }

  const Row warp_key{key.batch, key.token + warp_row, key.head};
  if (warp_key.token >= mask.tk) return;
  for_each(dk, dk_columns, [&](float& x, Cell /*cell*/) { x *= problem.scale; });
  if (problem.dk.present()) store_tile(problem.dk, warp_key, share.column, dk);
  if (problem.dv.present()) store_tile(problem.dv, warp_key, share.column, dv);
}

template <class T, int D, class S>
ATTNCHECK_DEVICE void process_share(const Params& p, const S& sequence, Share share) {
  for (;;) {
    process_key_tile<T, D>(p, sequence, share);
    share.key.token += p.splits * kBlockRows;
    if (share.key.token >= p.problem.mask.tk) break;
    block_barrier();  // No warp still reads this key tile.
  }
}

// The grid is [b, hkv, splits] flattened into x, and the slices in y.
template <class T, int D, class S>
ATTNCHECK_KERNEL void backward_kernel(const Params p) {
  const Grid block = block_index();
  const int64_t split = block.x % p.splits;
  Share share{.key = {.batch = block.x / p.splits / p.problem.hkv,
                      .token = split * kBlockRows,
                      .head = block.x / p.splits % p.problem.hkv},
              .column = static_cast<int>(block.y) * BackwardTiles<T, D>::kSlice,
              .dq_copy = split % p.dq_copies};
  if constexpr (kHasOptions<S>) {
    const Sequence sequence = sequence_of(p.options, share.key.batch);
    if (share.key.token >= sequence.keys.length) return;
    share.key.batch = 0;
    process_share<T, D>(narrowed(p, sequence), sequence, share);
  } else {
    process_share<T, D>(p, Dense{}, share);
  }
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::flash
