// How sequences are cut into chunks, and what the passes know of one.
#pragma once

#include "kernels/chunked/decay.hpp"
#include "kernels/recurrent/sequences.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

using linear::Variable;

// What the passes work on, for every operator: S = diag(e^g) S + k u^T and o = scale S^T q.
// In the gated family u is v. In the delta rule it is beta (v - the decayed S^T k).
struct Params {
  linear::Sequences sequences;
  int64_t slots;  // for chunks; where lengths differ, some stay empty
  int64_t heads;  // of the state
  int terms;      // see product.hpp
  float scale;
  bool by_channel;
  bool delta_rule;

  Variable q, k, v, o;  // dq and dk are those of one head of the state
  Variable initial_state, final_state;

  // In the workspace, in fp32. Without a backward pass there are only the sums and beta.
  View gate_sums, gate_gradient;
  Variable states;    // [slot, head, key, value]: S as a chunk finds it, dS as it leaves it
  Variable scores;    // [token, head, token of the chunk]: q . k, decayed
  Variable overlaps;  // the same of k . k
  View inverse;       // (I + diag(beta) overlaps)^-1
  Variable beta;
  View u;
  View d_residual;  // of beta (v - the decayed S^T k)
  View weighted;    // beta d_residual, which is dv
};

// Up to kTile tokens of one sequence, for one head of the state. No chunk spans two sequences.
struct Chunk {
  int64_t slot;
  int64_t head;
  int64_t heads;
  int64_t batch;
  int64_t first;
  int rows;

  // Of a [b, t, h, d] tensor. One with fewer heads shares each among neighbours.
  ATTNCHECK_DEVICE Matrix tokens(const View& view) const {
    const auto own = static_cast<uint32_t>(larger<int64_t>(1, view.shape[2]));
    auto index = static_cast<uint32_t>(head);
    if (own != heads) index /= static_cast<uint32_t>(heads) / own;
    return matrix_of<1>(view, {batch, first, index}, rows);
  }

  ATTNCHECK_DEVICE Matrix state(const View& view) const { return state_of(view, slot, head); }

  static ATTNCHECK_DEVICE Matrix state_of(const View& view, int64_t index, int64_t head) {
    return matrix_of<2>(view, {index, head, 0}, static_cast<int>(view.shape[2]));
  }
};

inline int64_t count_slots(const linear::Sequences& all) {
  if (all.cu_seqlens.present()) return all.tokens / kTile + all.count;
  return all.count * ceil_div(all.tokens, kTile);
}

// Packed sequences get a slot for every multiple of kTile that they pass, and one more.
ATTNCHECK_DEVICE int64_t first_slot(const linear::Sequences& all, int64_t n) {
  if (all.cu_seqlens.present()) return all[n].first / kTile + n;
  return n * ceil_div(all.tokens, kTile);
}

// Chunk `index` of sequence n. Past the sequence's end it has no rows.
ATTNCHECK_DEVICE Chunk chunk_of(const Params& p, int64_t n, int64_t head, int64_t index) {
  const linear::Sequence sequence = p.sequences[n];
  return {.slot = first_slot(p.sequences, n) + index,
          .head = head,
          .heads = p.heads,
          .batch = sequence.batch,
          .first = sequence.first + index * kTile,
          .rows = count_below(sequence.length, index * kTile, kTile)};
}

// In a grid of slots x heads.
ATTNCHECK_DEVICE Chunk assigned_chunk(const Params& p) {
  const int64_t slot = block_index().x / p.heads;
  int64_t n = 0;
  for (int64_t end = p.sequences.count; end - n > 1;) {
    const int64_t middle = (n + end) / 2;
    (first_slot(p.sequences, middle) <= slot ? n : end) = middle;
  }
  return chunk_of(p, n, block_index().x % p.heads, slot - first_slot(p.sequences, n));
}

// The first value channel of the block's slice.
ATTNCHECK_DEVICE int assigned_values() { return static_cast<int>(block_index().y) * kTile; }

ATTNCHECK_DEVICE Gates gates_of(const Params& p, const Chunk& chunk) {
  Matrix sums = chunk.tokens(p.gate_sums);
  if (!p.by_channel) sums.column_stride = 0;
  return {sums, p.by_channel};
}

// Something that reads the state at each token: scale (decayed S^T query + scores u).
// The queries do, after the update. In the delta rule the keys do too, before it, and what they
// read is taken from v. So one piece of code gives both results, and both gradients.
struct Reader {
  Matrix query, upstream, scores, d_scores;
  float scale;
  int low;  // of its first level
};

inline constexpr int kQueries = 0;
inline constexpr int kKeys = 1;

ATTNCHECK_DEVICE int count_readers(const Params& p) { return p.delta_rule ? 2 : 1; }

ATTNCHECK_DEVICE Reader reader_of(const Params& p, const Chunk& chunk, int which) {
  if (which == kKeys) {
    return {.query = chunk.tokens(p.k),
            .upstream = chunk.tokens(p.weighted),
            .scores = chunk.tokens(p.overlaps),
            .d_scores = chunk.tokens(p.overlaps.gradient),
            .scale = -1,
            .low = kBelowDiagonal};
  }
  return {.query = chunk.tokens(p.q),
          .upstream = chunk.tokens(p.o.gradient),
          .scores = chunk.tokens(p.scores),
          .d_scores = chunk.tokens(p.scores.gradient),
          .scale = p.scale,
          .low = kWithDiagonal};
}

// A slice of a state, by the whole block. An absent `from` gives zeros.
ATTNCHECK_DEVICE void copy_state(const Matrix& to, const Matrix& from) {
  for (int row = warp_index(); row < to.rows; row += kWarps) {
    for (int c = lane_index(); c < to.columns; c += kWarpSize) to.store(row, c, from(row, c));
  }
}

// One step of the state's gradient, for the keys from `key` on: to = decay from + update.
ATTNCHECK_DEVICE void carry(const Matrix& to, const Matrix& from, const Gates& gates, int key,
                            Sum update) {
  each(update, [&](float x, Cell cell) {
    const int row = key + cell.row;
    to.store(row, cell.column, gates.across_chunk(row) * from.at<float>(row, cell.column) + x);
  });
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET
