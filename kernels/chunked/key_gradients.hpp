// The backward pass that goes by slices of the keys: dq, dk and dg, in parallel over chunks.
//
// Gate t scales all that crosses it. So dg[t] is the sum of four kinds of term:
//   the incoming state, read at i >= t;
//   the update at j < t, in the outgoing state;
//   the incoming state, in the outgoing one;
//   the update at j < t, read at i >= t.
// The last is a sum from t on of (the pairs of a reading token) - (the pairs of a writing token).
// Both take the operands as they were rounded, so pairs that do not cross t cancel in fp32.
#pragma once

#include "kernels/chunked/chunks.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

using Terms = float[kTile][kTile + 1];  // of dg, as [token, channel of the slice]

// d_scores = scale upstream U^T, with the decay that the operands of its products will lack
ATTNCHECK_DEVICE void form_score_gradients(const Params& p, const Chunk& chunk,
                                           const Reader& reader) {
  const Gates gates = gates_of(p, chunk);
  Sum dots = product<Form::kABt>(p.terms, reader.upstream, chunk.tokens(p.u));
  each(dots, [&](float x, Cell cell) {
    if (cell.column > cell.row) return;
    reader.d_scores.at<float>(cell.row, cell.column) =
        reader.scale * x * gates.of_pair(cell.row, cell.column);
  });
}

// `part` times `factor` is a gradient of the operand `x`. Adds that of the plain query or key to
// `gradient`, and `sign` times that of x's exponent to `terms`.
ATTNCHECK_DEVICE void undo_decay(const Params& p, Sum part, float factor, const Decayed& x,
                                 Sum& gradient, Terms& terms, float sign) {
  each(part, [&](float dx, Cell cell) {
    const float decay = x.factor(cell.row, cell.column);
    const float operand = as_multiplied(p.terms, x.plain(cell.row, cell.column) * decay);
    dx *= factor;
    gradient[cell] += dx * decay;
    terms[cell.row][cell.column] += sign * operand * dx;
  });
}

// Returns the gradient of a slice of the reader's query, and adds to those of k and g.
ATTNCHECK_DEVICE Sum reader_gradients(const Params& p, const Chunk& chunk, const Reader& reader,
                                      int key, Sum& dk, Terms& from_here_on) {
  const Gates gates = gates_of(p, chunk);
  Decayed query = decayed(reader.query, gates, kChunkStart).columns_from(key);
  Decayed k = decayed(chunk.tokens(p.k), gates, kNoPivot).columns_from(key);
  Sum d_query{.rows = dk.rows, .columns = dk.columns};
  const Matrix state = chunk.state(p.states).rows_from(key);
  undo_decay(p, product<Form::kABt>(p.terms, reader.upstream, state), reader.scale, query, d_query,
             from_here_on, 1);
  for (Level level = level_from(kBelowDiagonal, gates); level.low < chunk.rows;
       level = level_from(level.high, gates)) {
    query.pivots = k.pivots = level.pivots(gates);
    const Pairs d_scores = pairs(reader.d_scores, level);
    const Groups groups{.of_a = level.group()};
    undo_decay(p, product<Form::kAB>(p.terms, d_scores, k, groups), 1, query, d_query, from_here_on,
               1);
    undo_decay(p, product<Form::kAtB>(p.terms, d_scores, query, groups), 1, k, dk, from_here_on,
               -1);
  }
  if (reader.low == kWithDiagonal) {  // A token's pair with itself crosses no gate.
    each(d_query, [&](float& x, Cell cell) {
      const float own = reader.d_scores.at<float>(cell.row, cell.row);
      x += own * k.plain(cell.row, cell.column);
      dk[cell] += own * query.plain(cell.row, cell.column);
    });
  }
  return d_query;
}

// Turns one channel of `after_here` into dg.
ATTNCHECK_DEVICE void sum_gate_terms(const Params& p, const Chunk& chunk, int key, int c,
                                     Terms& after_here, const Terms& from_here_on) {
  const Matrix state = chunk.state(p.states);
  const Matrix d_state = chunk.state(p.states.gradient);
  float sum = 0;
  for (int value = 0; value < state.columns; ++value) {
    sum += state.at<float>(key + c, value) * d_state.at<float>(key + c, value);
  }
  sum *= gates_of(p, chunk).across_chunk(key + c);
  for (int t = 0; t < chunk.rows; ++t) {
    const float term = after_here[t][c];
    after_here[t][c] = sum;
    sum += term;
  }
  sum = 0;
  for (int t = chunk.rows - 1; t >= 0; --t) {
    sum += from_here_on[t][c];
    after_here[t][c] += sum;
  }
}

static ATTNCHECK_KERNEL void key_gradients_kernel(const Params p) {
  const Chunk chunk = assigned_chunk(p);
  if (chunk.rows == 0) return;
#pragma unroll 1
  for (int r = 0; r < count_readers(p); ++r) form_score_gradients(p, chunk, reader_of(p, chunk, r));

  // A token's term counts for the gates after it, or for those up to its own.
  Terms& after_here = scratch_memory(p.terms).first;
  Terms& from_here_on = scratch_memory(p.terms).second;
  const Matrix dg = chunk.tokens(p.gate_gradient);
  const int thread = thread_index();
  float over_channels = 0;
  for (int key = 0; key < p.k.columns(); key += kTile) {
    const Decayed k = decayed(chunk.tokens(p.k), gates_of(p, chunk), kChunkEnd).columns_from(key);
    const Matrix d_state = chunk.state(p.states.gradient).rows_from(key);
    const Sum written = product<Form::kABt>(p.terms, chunk.tokens(p.u), d_state);
    Sum dk{.rows = k.rows, .columns = k.columns};
    each(dk, [&](float /*x*/, Cell cell) {
      after_here[cell.row][cell.column] = from_here_on[cell.row][cell.column] = 0;
    });
    undo_decay(p, written, 1, k, dk, after_here, 1);
#pragma unroll 1
    for (int r = 0; r < count_readers(p); ++r) {
      const Sum d_query = reader_gradients(p, chunk, reader_of(p, chunk, r), key, dk, from_here_on);
      if (r == kQueries) {
        store(chunk.tokens(p.q.gradient).columns_from(key), d_query);
      } else {
        add(dk, d_query, 1);
      }
    }
    store(chunk.tokens(p.k.gradient).columns_from(key), dk);

    if (!p.gate_gradient.present()) continue;
    block_barrier();  // The terms are whole.
    if (thread < k.columns) sum_gate_terms(p, chunk, key, thread, after_here, from_here_on);
    block_barrier();  // So are their sums.
    for (int c = 0; c < k.columns && thread < chunk.rows; ++c) {
      over_channels += after_here[thread][c];
      if (p.by_channel) dg.store(thread, key + c, after_here[thread][c]);
    }
  }
  if (!p.by_channel) dg.store(thread, 0, over_channels);
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET
