// The forward passes: scores in parallel over chunks, states in order, outputs in parallel again.
#pragma once

#include "kernels/chunked/chunks.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

// scores[i][j] = sum over c of query[i][c] k[j][c] e^(G[i][c] - G[j][c])
ATTNCHECK_DEVICE void form_scores(const Params& p, const Chunk& chunk, const Reader& reader) {
  const Gates gates = gates_of(p, chunk);
  const Matrix k = chunk.tokens(p.k);
  for (Level level = level_from(reader.low, gates); level.low < chunk.rows;
       level = level_from(level.high, gates)) {
    const int pivots = level.pivots(gates);
    Sum dots = product<Form::kABt>(p.terms, decayed(reader.query, gates, pivots),
                                   decayed(k, gates, pivots), {.of_result = level.group()});
    each(dots, [&](float x, Cell cell) {
      if (!level.holds(cell.row, cell.column)) return;
      reader.scores.at<float>(cell.row, cell.column) = x * gates.of_pair(cell.row, cell.column);
    });
  }
}

// T = (I + diag(beta) overlaps)^-1, by forward substitution in fp32. A thread solves one column.
ATTNCHECK_DEVICE void invert(const Params& p, const Chunk& chunk) {
  auto& [lower, solved] = scratch_memory(p.terms);
  const Matrix overlaps = chunk.tokens(p.overlaps);
  const Matrix beta = chunk.tokens(p.beta);
  block_barrier();  // The overlaps are whole.
  for (int i = warp_index(); i < chunk.rows; i += kWarps) {
    for (int j = lane_index(); j < i; j += kWarpSize) lower[i][j] = beta(i) * overlaps(i, j);
  }
  block_barrier();  // So is the system.
  const Matrix inverse = chunk.tokens(p.inverse);
  const int column = thread_index();
  for (int i = column; i < chunk.rows; ++i) {
    float x = i == column ? 1 : 0;
    for (int j = column; j < i; ++j) x -= lower[i][j] * solved[j][column];
    solved[i][column] = x;
    inverse.at<float>(i, column) = x;
  }
}

static ATTNCHECK_KERNEL void scores_kernel(const Params p) {
  const Chunk chunk = assigned_chunk(p);
  if (chunk.rows == 0) return;
#pragma unroll 1
  for (int r = 0; r < count_readers(p); ++r) form_scores(p, chunk, reader_of(p, chunk, r));
  if (p.delta_rule) invert(p, chunk);
}

// (e^G query) S, for a slice of the values
ATTNCHECK_DEVICE Sum read_state(const Params& p, const Chunk& chunk, const Matrix& query,
                                int value) {
  return product<Form::kAB>(p.terms, decayed(query, gates_of(p, chunk), kChunkStart),
                            chunk.state(p.states).columns_from(value));
}

// U = T diag(beta) (V - (e^G K) S): the WY form of the chunk's updates, applied to S.
ATTNCHECK_DEVICE void solve_updates(const Params& p, const Chunk& chunk, int value) {
  const Matrix v = chunk.tokens(p.v).columns_from(value);
  const Matrix u = chunk.tokens(p.u).columns_from(value);
  const Matrix beta = chunk.tokens(p.beta);
  Sum known = read_state(p, chunk, chunk.tokens(p.k), value);
  each(known, [&](float x, Cell cell) {
    u.at<float>(cell.row, cell.column) =
        beta.at<float>(cell.row, 0) * (v(cell.row, cell.column) - x);
  });
  store(u, product<Form::kAB>(p.terms, pairs(chunk.tokens(p.inverse), {kWithDiagonal, kTile}), u));
}

// S' = e^G[last] S + (e^(G[last] - G) K)^T U. A block takes one slice of one head of one sequence.
static ATTNCHECK_KERNEL void states_kernel(const Params p) {
  const int64_t n = block_index().x / p.heads;
  const int64_t head = block_index().x % p.heads;
  const int value = assigned_values();
  const int64_t chunks = ceil_div(p.sequences[n].length, kTile);
  const auto before = [&](int64_t index) {
    const Matrix whole = index == chunks ? Chunk::state_of(p.final_state, n, head)
                                         : chunk_of(p, n, head, index).state(p.states);
    return whole.columns_from(value);
  };
  copy_state(before(0), Chunk::state_of(p.initial_state, n, head).columns_from(value));
  for (int64_t index = 0; index < chunks; ++index) {
    const Chunk chunk = chunk_of(p, n, head, index);
    if (p.delta_rule) solve_updates(p, chunk, value);
    const Gates gates = gates_of(p, chunk);
    const Decayed k = decayed(chunk.tokens(p.k), gates, kChunkEnd);
    const Matrix u = chunk.tokens(p.u).columns_from(value);
    const Matrix next = before(index + 1);
    for (int key = 0; key < next.rows; key += kTile) {
      carry(next, before(index), gates, key, product<Form::kAtB>(p.terms, k.columns_from(key), u));
    }
  }
}

// scale ((e^G query) S + scores U), for a slice of the values
ATTNCHECK_DEVICE Sum read(const Params& p, const Chunk& chunk, const Reader& reader, int value) {
  Sum sum = read_state(p, chunk, reader.query, value);
  Sum within = product<Form::kAB>(p.terms, pairs(reader.scores, {reader.low, kTile}),
                                  chunk.tokens(p.u).columns_from(value));
  each(sum, [&](float& x, Cell cell) { x = reader.scale * (x + within[cell]); });
  return sum;
}

static ATTNCHECK_KERNEL void outputs_kernel(const Params p) {
  const Chunk chunk = assigned_chunk(p);
  if (chunk.rows == 0) return;
  const int value = assigned_values();
  store(chunk.tokens(p.o).columns_from(value),
        read(p, chunk, reader_of(p, chunk, kQueries), value));
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET
