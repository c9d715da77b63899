// The flash forward pass: each warp of a block owns one or two strips of 16 queries, and the keys
// stream past them.
#pragma once

#include "kernels/softmax/flash/options.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::flash {

// D is the padded head dim, of Q and K and of V alike.
template <class T, int D, class S>
struct ForwardTiles {
  static constexpr int kKeys = D <= 128 ? 64 : 32;
  // Two strips share each ldmatrix of K and V, where the registers hold both.
  static constexpr int kStrips = D <= 128 && !kHasOptions<S> ? 2 : 1;
  static constexpr int kQueries = kWarps * kStrips * kPiece;

  SharedTile<T, kQueries, D> q;
  SharedTile<T, kKeys, D> k[2];
  SharedTile<T, kKeys, D> v[2];
};

// What a warp keeps of its queries.
template <int Strips, int D>
struct WarpRows {
  OnlineSoftmax softmax[Strips][2];
  Accumulator<D> o[Strips];
};

// How much of a key tile is in use.
struct KeyExtent {
  int keys;
  int head_dim;
  int value_dim;
};

// Sets the scores of hidden keys and of padding to -inf.
template <int Keys>
ATTNCHECK_DEVICE void hide_scores(Accumulator<Keys>& s, const Mask& mask, int64_t first_query,
                                  int64_t first_key, int keys) {
  const int64_t query = first_query + lane_index() / kQuad;
  const int visible[2] = {count_below(mask.key_end(query), first_key, keys),
                          count_below(mask.key_end(query + 8), first_key, keys)};
  for_each(s, keys,
           [&](float& x, Cell cell) { x = cell.column < visible[cell.half] ? x : -kInfinity; });
}

// Turns scores into weights, and moves the output so far to the new maximum. Each lane keeps its
// own part of a row's sum.
template <int Keys, int D>
ATTNCHECK_DEVICE void softmax_step(OnlineSoftmax (&softmax)[2], Accumulator<Keys>& s,
                                   Accumulator<D>& o, Extent used) {
  float max[2] = {-kInfinity, -kInfinity};
  for_each(s, used.rows, [&](float x, Cell cell) { max[cell.half] = maximum(max[cell.half], x); });
  const float correction[2] = {softmax[0].raise_max(max_across<kQuad>(max[0])),
                               softmax[1].raise_max(max_across<kQuad>(max[1]))};
  for_each(o, used.columns, [&](float& x, Cell cell) { x *= correction[cell.half]; });
  for_each(s, used.rows, [&](float& x, Cell cell) {
    x = softmax[cell.half].template weight<kWeights>(x);
    softmax[cell.half].sum += x;
  });
}

// Adds one key tile to a warp's rows. `corner` is the first of their pairs.
template <class T, int D, class S, int Strips>
ATTNCHECK_DEVICE void attend(WarpRows<Strips, D>& rows, const Problem& problem, const S& sequence,
                             int warp_row, int stage, Pair corner, KeyExtent used) {
  constexpr int kKeys = ForwardTiles<T, D, S>::kKeys;
  auto& tiles = shared_memory<ForwardTiles<T, D, S>>();
  const int keys = used.keys;
  Accumulator<kKeys> s[Strips];
  add_products_transposed<Strips>(s, tiles.q, warp_row, tiles.k[stage], {keys, used.head_dim});
  if constexpr (kHasOptions<S>) {
    score_tile(s[0], sequence, problem.scale, corner, keys);
  } else {
#pragma unroll
    for (auto& strip : s) {
      for_each(strip, keys,
               [&](float& x, Cell /*cell*/) { x = rounded_product(x, problem.scale); });
    }
    if (!problem.mask.sees_all(corner.query, corner.key + kKeys)) {
#pragma unroll
      for (int m = 0; m < Strips; ++m) {
        hide_scores(s[m], problem.mask, corner.query + m * kPiece, corner.key, keys);
      }
    }
  }
  Operand<T, kKeys> weights[Strips];
#pragma unroll
  for (int m = 0; m < Strips; ++m) {
    softmax_step(rows.softmax[m], s[m], rows.o[m], {keys, used.value_dim});
    if constexpr (kHasOptions<S>) drop_weights(s[m], sequence, corner, keys);
    weights[m] = round_to_operand<T>(s[m], keys);
  }
  add_products<Strips>(rows.o, weights, tiles.v[stage], 0, {keys, used.value_dim});
}

// Normalises a strip, whose rows start at `first`, and writes their statistics.
template <int D>
ATTNCHECK_DEVICE void finish_rows(const Params& p, Row first, OnlineSoftmax (&softmax)[2],
                                  Accumulator<D>& o) {
  const int lane = lane_index();
  float inverse_sum[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    softmax[half].sum = sum_across<kQuad>(softmax[half].sum);
    inverse_sum[half] = softmax[half].inverse_sum();
    const Row query{first.batch, first.token + lane / kQuad + 8 * half, first.head};
    if (lane % kQuad == 0 && query.token < p.problem.mask.tq) {
      finish_row(p.problem, p.statistics, query, softmax[half]);
    }
  }
  for_each(o, D, [&](float& x, Cell cell) { x *= inverse_sum[cell.half]; });
}

// S is Dense, or the Sequence to which `p` is narrowed.
template <class T, int D, class S>
ATTNCHECK_DEVICE void process_query_tile(const Params& p, const S& sequence, int64_t batch,
                                         int64_t head, int64_t block_query) {
  using Tiles = ForwardTiles<T, D, S>;
  constexpr int kKeys = Tiles::kKeys;
  constexpr int kWarpQueries = Tiles::kStrips * kPiece;
  auto& tiles = shared_memory<Tiles>();
  const Problem& problem = p.problem;
  const Mask& mask = problem.mask;

  const int64_t kv_head = head / problem.group;
  const int block_queries = count_below(mask.tq, block_query, Tiles::kQueries);
  const int64_t block_key_end = mask.key_end(block_query + block_queries - 1);

  const int warp_row = uniform_warp_index() * kWarpQueries;
  const int64_t warp_query = block_query + warp_row;
  const int warp_queries = count_below(mask.tq, warp_query, kWarpQueries);
  const int64_t warp_key_end = warp_queries > 0 ? mask.key_end(warp_query + warp_queries - 1) : 0;

  // Key tiles start at multiples of their size, so that a row's bits do not depend on its block.
  int64_t block_key_begin = 0;
  if constexpr (kHasOptions<S>) block_key_begin = sequence.key_begin(block_query) / kKeys * kKeys;

  const bool wide = takes_whole_tiles<D, S>(problem);
  Feed<kThreads, T, D> k(p.k, {batch, block_key_begin, kv_head}, wide);
  Feed<kThreads, T, D> v(p.v, {batch, block_key_begin, kv_head}, wide);
  const auto prefetch = [&](int64_t key, int stage) {
    const int keys = count_below(block_key_end, key, kKeys);
    k.load(tiles.k[stage], keys);
    v.load(tiles.v[stage], keys);
    cp_async_commit();
  };
  if (block_key_end > block_key_begin) {
    Feed<kThreads, T, D>(p.q, {batch, block_query, head}, wide).load(tiles.q, block_queries);
    prefetch(block_key_begin, 0);
  }

  WarpRows<Tiles::kStrips, D> rows;
  if constexpr (kHasOptions<S>) {
    OnlineSoftmax(&softmax)[2] = rows.softmax[0];
    add_sink(softmax[0], sequence.options, head, lane_index() % kQuad == 0);
    softmax[1] = softmax[0];
  }
  int64_t key = block_key_begin;
  int stage = 0;
  const auto sweep = [&](int64_t end, auto whole) {
    for (; key < end; key += kKeys, stage ^= 1) {
      cp_async_wait<0>();
      block_barrier();  // This stage has arrived, and no warp still reads the other.
      if (key + kKeys < block_key_end) prefetch(key + kKeys, stage ^ 1);

      if (key >= warp_key_end) continue;
      const int keys = count_below(warp_key_end, key, kKeys);
      if constexpr (kHasOptions<S>) {
        if (key + keys <= sequence.key_begin(warp_query)) continue;
      }
      attend<T>(rows, problem, sequence, warp_row, stage, {head, warp_query, key},
                whole.value ? KeyExtent{kKeys, D, D}
                            : KeyExtent{keys, problem.head_dim, problem.value_dim});
    }
  };
  if constexpr (!kHasOptions<S>) sweep(wide ? block_key_end / kKeys * kKeys : 0, std::true_type{});
  sweep(block_key_end, std::false_type{});

  auto& outlet = open_outlet<kWarps, D>(tiles);
#pragma unroll
  for (int m = 0; m < Tiles::kStrips; ++m) {
    if (m * kPiece >= warp_queries) continue;
    const Row first{batch, warp_query + int64_t{m} * kPiece, head};
    finish_rows(p, first, rows.softmax[m], rows.o[m]);
    store_strip(outlet, problem.o, first, 0, rows.o[m]);
  }
}

// The grid is [b, hq, query tiles], flattened, since y and z would end at 65535. A head's
// blocks run together and share its keys in the L2 cache; the last, which sees most, starts first.
template <class T, int D, class S>
ATTNCHECK_KERNEL void forward_kernel(const Params p) {
  const Problem& problem = p.problem;
  constexpr int kQueries = ForwardTiles<T, D, S>::kQueries;
  const int64_t query_tiles = ceil_div(p.options.queries.most, kQueries);
  const int64_t block = block_index().x;
  const int64_t batch = block / query_tiles / problem.hq;
  const int64_t head = block / query_tiles % problem.hq;
  const int64_t block_query = (query_tiles - 1 - block % query_tiles) * kQueries;
  if constexpr (kHasOptions<S>) {
    const Sequence sequence = sequence_of(p.options, batch);
    if (block_query >= sequence.queries.length) return;
    process_query_tile<T, D>(narrowed(p, sequence), sequence, 0, head, block_query);
  } else {
    process_query_tile<T, D>(p, Dense{}, batch, head, block_query);
  }
}

template <class T, int D, class S>
void run_forward(Queue& queue, const Params& p) {
  using Tiles = ForwardTiles<T, D, S>;
  static_assert(sizeof(Tiles) <= kMaxSharedBytes);
  const Problem& problem = p.problem;
  pack<T>(queue, problem.q, p.q);
  pack<T>(queue, problem.k, p.k);
  pack<T>(queue, problem.v, p.v);
  const int64_t blocks =
      p.options.sequences * problem.hq * ceil_div(p.options.queries.most, Tiles::kQueries);
  if (blocks == 0) return;
  launch(queue, forward_kernel<T, D, S>,
         {.grid = {blocks}, .threads = kThreads, .shared_bytes = sizeof(Tiles)}, p);
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::flash
