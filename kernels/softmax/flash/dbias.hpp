// dbias: a block owns a tile of it, and adds up dS of the sequences and heads that share the tile.
// That repeats two products, but needs no atomics and no [b, hq, tq, tk] workspace.
#pragma once

#include "kernels/softmax/flash/options.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::flash {

inline constexpr int kBiasKeys = 32;

template <class T, int D>
struct BiasTiles {
  SharedTile<T, kBlockRows, D> q;
  SharedTile<T, kBlockRows, D> d_o;
  SharedTile<T, kBiasKeys, D> k;
  SharedTile<T, kBiasKeys, D> v;
};

// Adds this warp's rows of dS, for the tile whose first pair is `corner`.
template <class T, int D>
ATTNCHECK_DEVICE void add_ds(Accumulator<kBiasKeys>& sum, const Params& p, const Sequence& sequence,
                             Pair corner) {
  auto& tiles = shared_memory<BiasTiles<T, D>>();
  const int queries = count_below(p.problem.mask.tq, corner.query, kBlockRows);
  const int64_t key_end = p.problem.mask.key_end(corner.query + queries - 1);
  const int keys = count_below(key_end, corner.key, kBiasKeys);
  if (queries == 0 || keys == 0 || corner.key + keys <= sequence.key_begin(corner.query)) return;

  const Row query{0, corner.query, corner.head};
  const Row key{0, corner.key, corner.head / p.problem.group};
  load_async<kThreads>(tiles.q, p.q, query, queries);
  load_async<kThreads>(tiles.d_o, p.d_o, query, queries);
  load_async<kThreads>(tiles.k, p.k, key, keys);
  load_async<kThreads>(tiles.v, p.v, key, keys);
  cp_async_commit();
  cp_async_wait<0>();
  block_barrier();  // The tiles have arrived.

  const int warp_row = warp_index() * kPiece;
  if (warp_row < queries) {
    const auto s = product_transposed(tiles.q, warp_row, tiles.k, {keys, p.problem.head_dim});
    const auto dp = product_transposed(tiles.d_o, warp_row, tiles.v, {keys, p.problem.value_dim});
    for_each_rolled(keys, [&](int n, int i, int row, int column) {
      const Pair pair{corner.head, corner.query + warp_row + row, corner.key + column};
      const float scaled = rounded_product(s.x[n][i], p.problem.scale);
      sum.x[n][i] +=
          gradient_of<kWeights>(sequence, pair, p.statistics, scaled, dp.x[n][i]).d_score;
    });
  }
  block_barrier();  // No warp still reads them.
}

// The grid is [dbias's batch, its heads, query tiles, key tiles], flattened.
template <class T, int D>
ATTNCHECK_KERNEL void dbias_kernel(const Params whole) {
  const View& dbias = whole.options.dbias;
  const int64_t key_tiles = ceil_div(dbias.shape[3], kBiasKeys);
  const int64_t query_tiles = ceil_div(dbias.shape[1], kBlockRows);
  const int64_t block = block_index().x;
  const int64_t plane = block / key_tiles / query_tiles;
  const Row first{.batch = plane / dbias.shape[2],
                  .token = block / key_tiles % query_tiles * kBlockRows,
                  .head = plane % dbias.shape[2]};
  const int64_t key = block % key_tiles * kBiasKeys;

  const Sharers sequences = sharers(first.batch, dbias.shape[0], whole.options.sequences);
  const Sharers heads = sharers(first.head, dbias.shape[2], whole.problem.hq);
  Accumulator<kBiasKeys> sum;
  for (int64_t index = sequences.begin; index < sequences.end; ++index) {
    const Sequence sequence = sequence_of(whole.options, index);
    const Params p = narrowed(whole, sequence);
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      add_ds<T, D>(sum, p, sequence, {head, first.token, key});
    }
  }
  const Row warp_first{first.batch, first.token + warp_index() * kPiece, first.head};
  store_tile(dbias, warp_first, static_cast<int>(key), sum);
}

template <class T, int D>
void run_dbias(Queue& queue, const Params& p) {
  static_assert(sizeof(BiasTiles<T, D>) <= kMaxSharedBytes);
  const int64_t* shape = p.options.dbias.shape;
  const int64_t blocks =
      shape[0] * shape[2] * ceil_div(shape[1], kBlockRows) * ceil_div(shape[3], kBiasKeys);
  if (blocks == 0) return;
  launch(queue, dbias_kernel<T, D>,
         {.grid = {blocks}, .threads = kThreads, .shared_bytes = sizeof(BiasTiles<T, D>)}, p);
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::flash
