// The flash backward pass: a block owns 64 keys, 16 for each warp, and streams past them the
// queries of every head in their group.
//
//   P^T = exp(scale K Q^T - lse)         dV += P^T dO
//   dS^T = P^T (V dO^T - delta)          dK += scale dS^T Q          dQ += scale dS K
#pragma once

#include "kernels/softmax/flash/dq.hpp"
#include "kernels/softmax/flash/options.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::flash {

template <class T, int D, class S>
struct BackwardTiles {
  static constexpr int kQueries = D > 128 ? 16 : kHasOptions<S> ? 32 : 64;
  // dK and dV live in registers, which hold 128 columns of each. Wider heads take two blocks.
  static constexpr int kSlice = D <= 128 ? D : 128;

  struct Stage {
    SharedTile<T, kQueries, D> q;
    union {  // Both at once would pass 99 KB.
      SharedTile<T, kQueries, D> d_o;
      SharedTile<T, kBlockRows, kQueries> ds;  // dS^T
    };
    RowStatistics statistics[kQueries];
  };

  SharedTile<T, kBlockRows, D> k;
  SharedTile<T, kBlockRows, D> v;
  Stage stages[2];
};

// A block's share of the work.
struct Share {
  Row key;     // the first of its current key tile
  int column;  // the first of its slice of dQ, dK and dV
  int64_t dq_copy;
  int warp;
};

// How much of a key tile and a query tile is in use.
struct PairExtent {
  int keys;
  int queries;
  int head_dim;
  int value_dim;
  int dq, dk, dv;  // columns of the slice, 0 for a gradient that is not wanted
};

// Turns K Q^T into P^T, and V dO^T into dS^T, with 0 for hidden pairs and for padding of either
// kind.
template <int Queries>
ATTNCHECK_DEVICE void differentiate_dense(Accumulator<Queries>& s, Accumulator<Queries>& dp,
                                          const Problem& problem, const RowStatistics* statistics,
                                          Pair corner, int queries) {
  for_each(s, queries, [&](float& x, Cell cell) {
    const RowStatistics row = statistics[cell.column];
    x = row.probability<kWeights>(rounded_product(x, problem.scale));
    dp.x[cell.n][cell.i] = x * (dp.x[cell.n][cell.i] - row.delta);
  });
  const Mask& mask = problem.mask;
  const auto hidden_from = [&](int64_t key) {
    return key >= mask.tk ? queries : count_below(mask.query_begin(key), corner.query, queries);
  };
  if (queries == Queries && mask.sees_all(corner.query, corner.key + kPiece)) return;
  const int64_t key = corner.key + lane_index() / kQuad;
  const int hidden[2] = {hidden_from(key), hidden_from(key + 8)};
  for_each(s, queries, [&](float& x, Cell cell) {
    if (cell.column < hidden[cell.half] || cell.column >= queries) x = dp.x[cell.n][cell.i] = 0;
  });
}

// dQ += dS K. Each warp takes a patch of the result, and an element falls to the same thread for
// every key tile.
template <int Slice, class T, int Queries, int D>
ATTNCHECK_DEVICE void add_dq(const Params& p, SharedTile<T, kBlockRows, Queries>& ds,
                             SharedTile<T, kBlockRows, D>& k, const Share& share, Row query,
                             PairExtent used) {
  constexpr int kColumns = larger(kPiece, Slice / kWarps);
  constexpr int kAcross = Slice / kColumns;
  constexpr int kStrips = Queries / kPiece * kAcross / kWarps;
  const int row = share.warp / kAcross * kStrips * kPiece;
  const int column = share.column + share.warp % kAcross * kColumns;
  const int columns = smaller(share.column + used.dq - column, kColumns);
  if (row >= used.queries || columns <= 0) return;

  const int lane = lane_index();
  Accumulator<kColumns> dq[kStrips];
#pragma unroll
  for (int key = 0; key < kBlockRows; key += kPiece) {
    if (key >= used.keys) continue;
    Fragment right[kColumns / kPiece];
#pragma unroll
    for (int n = 0; n < kColumns; n += kPiece) {
      if (n < columns) right[n / kPiece] = ldmatrix_trans(quarters_down(k, key, column + n, lane));
    }
#pragma unroll
    for (int m = 0; m < kStrips; ++m) {
      if (row + m * kPiece >= used.queries) continue;
      const Fragment left = ldmatrix_trans(quarters_across(ds, key, row + m * kPiece, lane));
#pragma unroll
      for (int n = 0; n < kColumns; n += kPiece) {
        if (n < columns) multiply_pieces<T>(dq[m], n / kPiece, left, right[n / kPiece]);
      }
    }
  }
  Row first = dq_piece(p, share.dq_copy, query, column);
  first.token += row;
#pragma unroll
  for (int m = 0; m < kStrips; ++m, first.token += kPiece) {
    add_to_sums(p.dq_sums, first, dq[m], {used.queries - row - m * kPiece, columns});
  }
}

// What a warp keeps of its keys.
template <int Columns>
struct WarpKeys {
  Accumulator<Columns> dk;
  Accumulator<Columns> dv;
};

// Adds what the query tile at `query` gives to the three gradients.
template <class T, int D, class S, int Columns>
ATTNCHECK_DEVICE void add_gradients(WarpKeys<Columns>& sums, const Params& p, const S& sequence,
                                    const Share& share, int stage, Row query, PairExtent used) {
  auto& tiles = shared_memory<BackwardTiles<T, D, S>>();
  auto& current = tiles.stages[stage];
  const int queries = used.queries;
  const int warp_row = share.warp * kPiece;
  const bool has_keys = warp_row < used.keys;
  Operand<T, BackwardTiles<T, D, S>::kQueries> ds{};
  if (has_keys) {
    auto s = product_transposed(tiles.k, warp_row, current.q, {queries, used.head_dim});
    auto dp = product_transposed(tiles.v, warp_row, current.d_o, {queries, used.value_dim});
    const Pair corner{query.head, query.token, share.key.token + warp_row};
    if constexpr (kHasOptions<S>) {
      differentiate_tile(s, dp, p, sequence, corner, queries);
    } else {
      differentiate_dense(s, dp, p.problem, current.statistics, corner, queries);
    }
    ds = round_to_operand<T>(dp, queries);
    add_product(sums.dv, round_to_operand<T>(s, queries), current.d_o, share.column,
                {queries, used.dv});
  }
  if (used.dq > 0) {
    block_barrier();  // No warp still reads dO.
    if (has_keys) store_operand(current.ds, warp_row, ds, queries);
  }
  if (has_keys) add_product(sums.dk, ds, current.q, share.column, {queries, used.dk});
  if (used.dq > 0) {
    block_barrier();  // dS is whole.
    add_dq<Columns>(p, current.ds, tiles.k, share, query, used);
  }
}

// S is Dense, or the Sequence to which `p` is narrowed.
template <class T, int D, class S>
ATTNCHECK_DEVICE void process_key_tile(const Params& p, const S& sequence, const Share& share) {
  constexpr int kQueries = BackwardTiles<T, D, S>::kQueries;
  constexpr int kSlice = BackwardTiles<T, D, S>::kSlice;
  auto& tiles = shared_memory<BackwardTiles<T, D, S>>();
  const Problem& problem = p.problem;
  const Mask& mask = problem.mask;
  const Row key = share.key;
  const int tile_keys = count_below(mask.tk, key.token, kBlockRows);
  const bool wide = takes_whole_tiles<D, S>(problem);
  const auto in_slice = [&](const View& view) {
    return count_below(view.columns(), share.column, kSlice);
  };

  // Query tiles start at multiples of their size, whatever the key tile.
  const int64_t query_begin = mask.query_begin(key.token);
  int64_t query_end = mask.tq;
  if constexpr (kHasOptions<S>) query_end = sequence.query_end(key.token + kBlockRows - 1);
  const int64_t first_query = query_begin / kQueries * kQueries;
  const int64_t head_end = (key.head + 1) * problem.group;
  const int64_t first_head = query_begin < query_end ? key.head * problem.group : head_end;
  if (first_head < head_end) {
    Feed<kThreads, T, D>(p.k, key, wide).load(tiles.k, tile_keys);
    Feed<kThreads, T, D>(p.v, key, wide).load(tiles.v, tile_keys);
  }

  WarpKeys<kSlice> sums;
  int stage = 0;
  for (int64_t head = first_head; head < head_end; ++head) {
    Row query{key.batch, first_query, head};
    Feed<kThreads, T, D> q(p.q, query, wide);
    Feed<kThreads, T, D> d_o(p.d_o, query, wide);
    const RowStatistics* statistics =
        p.statistics + statistics_index(problem, query) + thread_index();
    const auto prefetch = [&](int64_t token, int into) {
      const int queries = count_below(mask.tq, token, kQueries);
      q.load(tiles.stages[into].q, queries);
      d_o.load(tiles.stages[into].d_o, queries);
      if (!kHasOptions<S> && thread_index() < queries) {
        cp_async(&tiles.stages[into].statistics[thread_index()], statistics, sizeof(RowStatistics));
      }
      statistics += kQueries;
      cp_async_commit();
    };
    const auto sweep = [&](int64_t end, auto whole) {
      for (; query.token < end; query.token += kQueries, stage ^= 1) {
        cp_async_wait<0>();
        block_barrier();  // This stage has arrived, and no warp still reads the other.
        if (query.token + kQueries < query_end) prefetch(query.token + kQueries, stage ^ 1);

        const int queries = count_below(mask.tq, query.token, kQueries);
        const int keys =
            count_below(mask.key_end(query.token + queries - 1), key.token, kBlockRows);
        add_gradients<T, D>(
            sums, p, sequence, share, stage, query,
            whole.value
                ? PairExtent{kBlockRows, kQueries, D, D, kSlice, kSlice, kSlice}
                : PairExtent{keys, queries, problem.head_dim, problem.value_dim,
                             in_slice(problem.dq), in_slice(problem.dk), in_slice(problem.dv)});
      }
    };
    prefetch(first_query, stage);
    if constexpr (!kHasOptions<S>) {
      const bool whole = wide && tile_keys == kBlockRows && problem.dq.present();
      sweep(whole ? query_end / kQueries * kQueries : 0, std::true_type{});
    }
    sweep(query_end, std::false_type{});
  }

  auto& outlet = open_outlet<kWarps, kSlice>(tiles);
  const Row warp_key{key.batch, key.token + int64_t{share.warp} * kPiece, key.head};
  for_each(sums.dk, kSlice, [&](float& x, Cell /*cell*/) { x *= problem.scale; });
  store_strip(outlet, problem.dk, warp_key, share.column, sums.dk);
  store_strip(outlet, problem.dv, warp_key, share.column, sums.dv);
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
  using Tiles = BackwardTiles<T, D, S>;
  const Grid block = block_index();
  const int64_t split = block.x % p.splits;
  Share share{.key = {.batch = block.x / p.splits / p.problem.hkv,
                      .token = split * kBlockRows,
                      .head = block.x / p.splits % p.problem.hkv},
              .column = D > Tiles::kSlice ? static_cast<int>(block.y) * Tiles::kSlice : 0,
              .dq_copy = split % p.dq_copies,
              .warp = uniform_warp_index() & (kWarps - 1)};  // a range that the compiler knows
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
