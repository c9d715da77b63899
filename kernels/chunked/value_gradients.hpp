// The backward passes that go by slices of the values: the state's gradient, dv and dbeta.
#pragma once

#include "kernels/chunked/chunks.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

// dU = (e^(G[last] - G) K) dS + scale scores^T dO
ATTNCHECK_DEVICE Sum update_gradient(const Params& p, const Chunk& chunk, int value) {
  const Decayed k = decayed(chunk.tokens(p.k), gates_of(p, chunk), kChunkEnd);
  Sum du = product<Form::kAB>(p.terms, k, chunk.state(p.states.gradient).columns_from(value));
  const Reader queries = reader_of(p, chunk, kQueries);
  add(du,
      product<Form::kAtB>(p.terms, pairs(queries.scores, {queries.low, kTile}),
                          queries.upstream.columns_from(value)),
      queries.scale);
  return du;
}

// The adjoint of U = T diag(beta) residual: d_residual = T^T dU, and dv = beta d_residual.
ATTNCHECK_DEVICE void solve_residuals(const Params& p, const Chunk& chunk, int value) {
  const Matrix d_residual = chunk.tokens(p.d_residual).columns_from(value);
  const Matrix weighted = chunk.tokens(p.weighted).columns_from(value);
  const Matrix dv = chunk.tokens(p.v.gradient).columns_from(value);
  const Matrix beta = chunk.tokens(p.beta);
  store(d_residual, update_gradient(p, chunk, value));
  const Pairs inverse = pairs(chunk.tokens(p.inverse), {kWithDiagonal, kTile});
  Sum solved = product<Form::kAtB>(p.terms, inverse, d_residual);
  each(solved, [&](float x, Cell cell) {
    d_residual.at<float>(cell.row, cell.column) = x;
    x *= beta.at<float>(cell.row, 0);
    weighted.at<float>(cell.row, cell.column) = x;
    dv.store(cell.row, cell.column, x);
  });
}

// dS before a chunk = e^G[last] (dS after it) + each reader's scale (e^G query)^T upstream
static ATTNCHECK_KERNEL void state_gradients_kernel(const Params p) {
  const int64_t n = block_index().x / p.heads;
  const int64_t head = block_index().x % p.heads;
  const int value = assigned_values();
  const int64_t last = ceil_div(p.sequences[n].length, kTile) - 1;
  const auto after = [&](int64_t index) {
    const Matrix whole = index < 0 ? Chunk::state_of(p.initial_state.gradient, n, head)
                                   : chunk_of(p, n, head, index).state(p.states.gradient);
    return whole.columns_from(value);
  };
  copy_state(after(last), Chunk::state_of(p.final_state.gradient, n, head).columns_from(value));
  for (int64_t index = last; index >= 0; --index) {
    const Chunk chunk = chunk_of(p, n, head, index);
    if (p.delta_rule) solve_residuals(p, chunk, value);
    const Gates gates = gates_of(p, chunk);
    const Matrix previous = after(index - 1);
    for (int key = 0; key < previous.rows; key += kTile) {
      Sum update{.rows = previous.rows_from(key).rows, .columns = previous.columns};
#pragma unroll 1
      for (int r = 0; r < count_readers(p); ++r) {
        const Reader reader = reader_of(p, chunk, r);
        const Decayed query = decayed(reader.query, gates, kChunkStart).columns_from(key);
        add(update, product<Form::kAtB>(p.terms, query, reader.upstream.columns_from(value)),
            reader.scale);
      }
      carry(previous, after(index), gates, key, update);
    }
  }
}

// For the gated family, where dv is dU.
static ATTNCHECK_KERNEL void value_gradients_kernel(const Params p) {
  const Chunk chunk = assigned_chunk(p);
  if (chunk.rows == 0) return;
  const int value = assigned_values();
  store(chunk.tokens(p.v.gradient).columns_from(value), update_gradient(p, chunk, value));
}

// scale ((e^G query) S + scores U), for a slice of the values
ATTNCHECK_DEVICE Sum read(const Params& p, const Chunk& chunk, const Reader& reader, int value) {
  Sum sum = product<Form::kAB>(p.terms, decayed(reader.query, gates_of(p, chunk), kChunkStart),
                               chunk.state(p.states).columns_from(value));
  Sum within = product<Form::kAB>(p.terms, pairs(reader.scores, {reader.low, kTile}),
                                  chunk.tokens(p.u).columns_from(value));
  each(sum, [&](float& x, Cell cell) { x = reader.scale * (x + within[cell]); });
  return sum;
}

// dbeta = d_residual . (v - what the key reads). Dividing u by beta instead would fail at 0.
static ATTNCHECK_KERNEL void beta_gradient_kernel(const Params p) {
  const Chunk chunk = assigned_chunk(p);
  if (chunk.rows == 0) return;
  const Matrix v = chunk.tokens(p.v);
  const Matrix d_residual = chunk.tokens(p.d_residual);
  float sums[2] = {};
  for (int value = 0; value < v.columns; value += kTile) {
    Sum taken = read(p, chunk, reader_of(p, chunk, kKeys), value);
    each(taken, [&](float x, Cell cell) {
      const int c = value + cell.column;
      sums[cell.half] += d_residual.at<float>(cell.row, c) * (v(cell.row, c) + x);
    });
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = warp_index() * kPiece + half * 8 + lane_index() / kQuad;
    const float sum = sum_across<kQuad>(sums[half]);
    if (lane_index() % kQuad == 0) chunk.tokens(p.beta.gradient).store(row, 0, sum);
  }
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET
