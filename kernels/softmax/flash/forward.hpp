// The flash forward pass: a block owns 64 queries, 16 for each warp, and streams the keys past
// them.
#pragma once

#include "kernels/softmax/flash/options.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::flash {

// D is the padded head dim, of Q and K and of V alike.
template <class T, int D>
struct ForwardTiles {
  static constexpr int kKeys = D <= 128 ? 64 : 32;

  SharedTile<T, kBlockRows, D> q;
  SharedTile<T, kKeys, D> k[2];
  SharedTile<T, kKeys, D> v[2];
};

// Scales the products, and sets those of hidden keys and of padding to -inf.
template <int Keys>
ATTNCHECK_DEVICE void scale_and_mask(Accumulator<Keys>& s, const Problem& problem,
                                     int64_t first_query, int64_t first_key, int keys) {
  const int64_t query = first_query + lane_index() / kQuad;
  const int visible[2] = {count_below(problem.mask.key_end(query), first_key, keys),
                          count_below(problem.mask.key_end(query + 8), first_key, keys)};
  for_each(s, keys, [&](float& x, Cell cell) {
    x = cell.column < visible[cell.half] ? rounded_product(x, problem.scale) : -kInfinity;
  });
}

// Turns scores into weights, and moves the output so far to the new maximum. Each lane keeps its
// own part of a row's sum.
template <int Keys, int D>
ATTNCHECK_DEVICE void softmax_step(OnlineSoftmax (&softmax)[2], Accumulator<Keys>& s,
                                   Accumulator<D>& o, Extent used) {
  float max[2] = {-kInfinity, -kInfinity};
  for_each(s, used.rows, [&](float x, Cell cell) { max[cell.half] = larger(max[cell.half], x); });
  const float correction[2] = {softmax[0].raise_max(max_across<kQuad>(max[0])),
                               softmax[1].raise_max(max_across<kQuad>(max[1]))};
  for_each(o, used.columns, [&](float& x, Cell cell) { x *= correction[cell.half]; });
  for_each(s, used.rows, [&](float& x, Cell cell) {
    x = softmax[cell.half].weight(x);
    softmax[cell.half].sum += x;
  });
}

// Normalises and writes a warp's rows, from `first` on.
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
  for_each(o, p.problem.value_dim, [&](float& x, Cell cell) { x *= inverse_sum[cell.half]; });
  store_tile(p.problem.o, first, 0, o);
}

// S is Dense, or the Sequence to which `p` is narrowed.
template <class T, int D, class S>
ATTNCHECK_DEVICE void process_query_tile(const Params& p, const S& sequence, int64_t batch,
                                         int64_t head, int64_t block_query) {
  constexpr int kKeys = ForwardTiles<T, D>::kKeys;
  auto& tiles = shared_memory<ForwardTiles<T, D>>();
  const Problem& problem = p.problem;
  const Mask& mask = problem.mask;

  const int64_t kv_head = head / problem.group;
  const int block_queries = count_below(mask.tq, block_query, kBlockRows);
  const int64_t block_key_end = mask.key_end(block_query + block_queries - 1);

  const int warp_row = warp_index() * kPiece;
  const int64_t warp_query = block_query + warp_row;
  const int warp_queries = count_below(mask.tq, warp_query, kPiece);
  const int64_t warp_key_end = warp_queries > 0 ? mask.key_end(warp_query + warp_queries - 1) : 0;

  // Key tiles start at multiples of their size, so that a row's bits do not depend on its block.
  int64_t block_key_begin = 0;
  if constexpr (kHasOptions<S>) block_key_begin = sequence.key_begin(block_query) / kKeys * kKeys;

  const auto prefetch = [&](int64_t key, int stage) {
    const int keys = count_below(block_key_end, key, kKeys);
    load_async<kThreads>(tiles.k[stage], p.k, {batch, key, kv_head}, keys);
    load_async<kThreads>(tiles.v[stage], p.v, {batch, key, kv_head}, keys);
    cp_async_commit();
  };
  if (block_key_end > block_key_begin) {
    load_async<kThreads>(tiles.q, p.q, {batch, block_query, head}, block_queries);
    prefetch(block_key_begin, 0);
  }

  OnlineSoftmax softmax[2];
  if constexpr (kHasOptions<S>) {
    add_sink(softmax[0], sequence.options, head, lane_index() % kQuad == 0);
    softmax[1] = softmax[0];
  }
  Accumulator<D> o;
  int stage = 0;
  for (int64_t key = block_key_begin; key < block_key_end; key += kKeys, stage ^= 1) {
    cp_async_wait<0>();
    block_barrier();  // This stage has arrived, and no warp still reads the other.
    if (key + kKeys < block_key_end) prefetch(key + kKeys, stage ^ 1);

    const int keys = count_below(warp_key_end, key, kKeys);
    if (keys == 0) continue;
    if constexpr (kHasOptions<S>) {
      if (key + keys <= sequence.key_begin(warp_query)) continue;
    }
    auto s = product_transposed(tiles.q, warp_row, tiles.k[stage], {keys, problem.head_dim});
    if constexpr (kHasOptions<S>) {
      score_tile(s, sequence, problem.scale, {head, warp_query, key}, keys);
    } else {
      scale_and_mask(s, problem, warp_query, key, keys);
    }
    softmax_step(softmax, s, o, {keys, problem.value_dim});
    if constexpr (kHasOptions<S>) drop_weights(s, sequence, {head, warp_query, key}, keys);
    add_product(o, round_to_operand<T>(s, keys), tiles.v[stage], 0, {keys, problem.value_dim});
  }
  if (warp_queries > 0) finish_rows(p, {batch, warp_query, head}, softmax, o);
}

// The grid is [b, hq, query tiles], flattened, since y and z would end at 65535.
template <class T, int D, class S>
ATTNCHECK_KERNEL void forward_kernel(const Params p) {
  const Problem& problem = p.problem;
  const int64_t query_tiles = ceil_div(p.options.queries.most, kBlockRows);
  const int64_t block = block_index().x;
  const int64_t batch = block / query_tiles / problem.hq;
  const int64_t head = block / query_tiles % problem.hq;
  const int64_t block_query = block % query_tiles * kBlockRows;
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
  static_assert(sizeof(ForwardTiles<T, D>) <= kMaxSharedBytes);
  const Problem& problem = p.problem;
  pack<T>(queue, problem.q, p.q);
  pack<T>(queue, problem.k, p.k);
  pack<T>(queue, problem.v, p.v);
  const int64_t blocks =
      p.options.sequences * problem.hq * ceil_div(p.options.queries.most, kBlockRows);
  if (blocks == 0) return;
  launch(queue, forward_kernel<T, D, S>,
         {.grid = {blocks}, .threads = kThreads, .shared_bytes = sizeof(ForwardTiles<T, D>)}, p);
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::flash
