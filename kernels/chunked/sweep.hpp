// The forward pass from chunk to chunk: states and outputs, with the state in registers.
//
// A block takes 64 value channels of one head of one sequence, and each warp 16 of them. A warp
// holds S, U and O transposed, so each is the left operand of the next product as it stands.
#pragma once

#include "kernels/chunked/operands.hpp"
#include "kernels/device/occupancy.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

using Strip = Accumulator<kTile>;  // [the warp's value channel, key or token]

// `Slices` is the most slices of the keys that a variant has room for.
template <int Most, int Slices>
struct SweepMemory {
  static constexpr int kTerms = Most;
  static constexpr int kDepth = Most == 1 ? 5 : 3;

  Tile tiles[kDepth][Most];
  Stage stage;
  Packed sources[3 * Slices + 3];  // the first chunk's tiles, in the order of their use
  float decay[Slices * kTile];     // across the chunk
  float beta[kTile];
};

// The right operands of a sequence, which arrive up to kDepth - 1 tiles ahead of their use.
template <class Memory>
struct Stream {
  Memory& memory;
  int terms;
  int sources;
  int64_t length;
  int64_t token = 0;
  int rows = count_below(length, 0, kTile);
  int source = 0;
  int slot = 0;  // to fill next, and until then the one in use

  // Starts to copy a tile, with zeros outside its extent.
  ATTNCHECK_DEVICE void request() {
    const Packed from = memory.sources[source];
    const int row = first_run_row();
    const int column = run_column();
    const int row_bytes = 2 * larger(0, smaller(kRun, from.columns - column));
    const Bfloat16* own = from.first + (token + row) * from.row_stride + column;
#pragma unroll 1
    for (int t = 0; t < terms && rows > 0; ++t, own += from.term_stride) {
      Bfloat16* to = memory.tiles[slot][t].at(row, column);
#pragma unroll
      for (int i = 0; i < kTile; i += kRunRows) {
        const int bytes = i + row < rows ? row_bytes : 0;
        cp_async(to + i * kTile, bytes > 0 ? own + i * from.row_stride : from.first, bytes);
      }
    }
    cp_async_commit();
    slot = slot + 1 == Memory::kDepth ? 0 : slot + 1;
    if (++source < sources) return;
    source = 0;
    token += kTile;
    rows = count_below(length, token, kTile);
  }

  // The terms of the next tile, which stay until the next call. It holds a barrier.
  ATTNCHECK_DEVICE Tile* next() {
    cp_async_wait<Memory::kDepth - 2>();
    block_barrier();  // This tile is whole, and no warp still reads the last.
    request();
    return memory.tiles[slot];
  }
};

// Lists the tiles of a chunk, and starts to copy the first.
template <class Memory>
ATTNCHECK_DEVICE Stream<Memory> open_stream(const Forward& f, const Chunk& first, int64_t length,
                                            int value) {
  const Params& p = f.core;
  Stream<Memory> stream{shared_memory<Memory>(), terms_of<Memory::kTerms>(p), 0, length};
  const auto add = [&](const View& operand, int begin, int end) {
    for (int column = begin; column < end; column += kTile, ++stream.sources) {
      if (thread_index() != 0) continue;
      Packed source = packed(p, first, operand);
      source.first += column;
      source.columns -= column;
      stream.memory.sources[stream.sources] = source;
    }
  };
  add(f.operands.values, value, value + 1);
  if (p.delta_rule) {
    add(f.operands.reading_keys, 0, p.k.columns());
    add(f.operands.inverse, 0, 1);
  }
  add(f.operands.scores, 0, 1);
  add(f.operands.queries, 0, p.k.columns());
  add(f.operands.writing_keys, 0, p.k.columns());
  block_barrier();  // The list is whole.
#pragma unroll 1
  for (int i = 0; i < Memory::kDepth - 1; ++i) stream.request();
  return stream;
}

enum class Right { kPlain, kTransposed, kLowerTransposed };

// c += a b, where b is the tile or its transpose, and has the extent `used`.
template <Right R, int Most>
ATTNCHECK_DEVICE void add_pieces(Strip& c, const Strip& a, Tile* b, int terms, Extent used) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < kTile; k += kPiece) {
    if (k >= used.rows) continue;
    Run run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.x[i] = a.x[k / 8 + i / 4][i % 4];
    const Split<Most> left = split<Most>(run, terms);
#pragma unroll
    for (int n = R == Right::kLowerTransposed ? k : 0; n < kTile; n += kPiece) {
      if (n >= used.columns) continue;
      Split<Most> right{};
#pragma unroll
      for (int t = 0; t < Most; ++t) {
        if (t >= terms) continue;
        right.term[t] = R == Right::kPlain ? ldmatrix_trans(quarters_down(b[t], k, n, lane))
                                           : ldmatrix(quarters_across(b[t], n, k, lane));
      }
      multiply(c, n / kPiece, left, right, terms);
    }
  }
}

// Without a branch between its pieces, the loads of a whole tile run ahead of its products.
template <Right R, int Most>
ATTNCHECK_DEVICE void accumulate(Strip& c, const Strip& a, Tile* b, int terms, Extent used) {
  if (Most == 1 && smaller(used.rows, used.columns) > kTile - kPiece) {
    add_pieces<R, Most>(c, a, b, terms, {kTile, kTile});
  } else {
    add_pieces<R, Most>(c, a, b, terms, used);
  }
}

// V^T, from its terms.
ATTNCHECK_DEVICE Strip load_values(Tile* v, int terms, int rows) {
  Strip strip;
#pragma unroll 1
  for (int t = terms - 1; t >= 0; --t) {
    const auto term = load_transposed(v[t], warp_index() * kPiece, rows);
#pragma unroll
    for (int n = 0; n < kTile / 8; n += 2) {
      const Run run = widen_pairs<Bfloat16>(term.piece[n / 2].pair);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        float& x = strip.x[n + i / 4][i % 4];
        x = t == terms - 1 ? run.x[i] : x + run.x[i];
      }
    }
  }
  return strip;
}

ATTNCHECK_DEVICE float& staged(Stage& stage, Cell cell) {
  return stage.x[cell.column][warp_index() * kPiece + cell.row];
}

// to = factor strip^T, by the whole block.
ATTNCHECK_DEVICE void store_strips(const Matrix& to, Strip& strip, float factor, Stage& stage) {
  block_barrier();  // No warp still reads the stage.
  for_each(strip, kTile, [&](float x, Cell cell) { staged(stage, cell) = factor * x; });
  block_barrier();  // The stage is whole.
  copy_out(to, stage);
}

ATTNCHECK_DEVICE Strip load_strips(const Matrix& from, Stage& stage) {
  Strip strip;
  if (from.rows == 0) return strip;
  block_barrier();  // No warp still reads the stage.
  copy_in(stage, from);
  block_barrier();  // The stage is whole.
  for_each(strip, kTile, [&](float& x, Cell cell) { x = staged(stage, cell); });
  return strip;
}

// For each chunk:  U = T diag(beta) (V - (e^G K) S) in the delta rule, and otherwise V;
//                  O = scale (scores U + (e^G Q) S);
//                  S = e^G[last] S + (e^(G[last] - G) K)^T U.
template <int Most, int Slices>
static ATTNCHECK_KERNEL void ATTNCHECK_LAUNCH_BOUNDS(kThreads, Most == 1 ? 3 : 2)
    sweep_kernel(const Forward f) {
  using Memory = SweepMemory<Most, Slices>;
  // Rolled loops over the slices put a wide state into local memory, and keep the build short.
  [[maybe_unused]] constexpr int kUnrolled = Most == 1 ? Slices : 1;
  constexpr int kKeysEach = Slices * kTile / kThreads;
  const Params& p = f.core;
  auto& memory = shared_memory<Memory>();
  const int terms = terms_of<Most>(p);
  const int thread = thread_index();
  const int64_t value_slices = ceil_div(p.v.columns(), kTile);
  const int value = static_cast<int>(block_index().x % value_slices) * kTile;
  const int64_t head = block_index().x / value_slices % p.heads;
  const int64_t n = block_index().x / value_slices / p.heads;
  const int64_t length = p.sequences[n].length;
  const bool idle = value + warp_index() * kPiece >= p.v.columns();
  const auto keys = [&](int slice) { return p.k.columns() - slice * kTile; };

  Chunk chunk = chunk_of(p, n, head, 0);
  Stream<Memory> stream = open_stream<Memory>(f, chunk, length, value);
  Strip state[Slices];
#pragma unroll kUnrolled
  for (int s = 0; s < Slices; ++s) {
    const Matrix initial = Chunk::state_of(p.initial_state, n, head).columns_from(value);
    state[s] = load_strips(initial.rows_from(s * kTile), memory.stage);
  }

  for (int64_t done = 0;; done += kTile, chunk.first += kTile, ++chunk.slot) {
    chunk.rows = count_below(length, done, kTile);
    if (chunk.rows == 0 || p.states.present()) {
      const Matrix whole =
          chunk.rows == 0 ? Chunk::state_of(p.final_state, n, head) : chunk.state(p.states);
#pragma unroll kUnrolled
      for (int s = 0; s < Slices; ++s) {
        const Matrix slice = whole.columns_from(value).rows_from(s * kTile);
        if (slice.rows > 0) store_strips(slice, state[s], 1, memory.stage);
      }
    }
    if (chunk.rows == 0) return;
    const int rows = idle ? 0 : chunk.rows;
    const auto read_state = [&](Strip& sum) {
#pragma unroll kUnrolled
      for (int s = 0; s < Slices; ++s) {
        if (keys(s) <= 0) continue;
        accumulate<Right::kTransposed, Most>(sum, state[s], stream.next(), terms, {keys(s), rows});
      }
    };

    // These are read long before they are shared, so that nothing waits for them.
    float decay[kKeysEach];
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) {
      const int c = i * kThreads + thread;
      decay[i] = c < p.k.columns() ? decays_of(f, chunk)[c] : 0;
    }
    const bool has_beta = p.delta_rule && thread < chunk.rows;
    const float beta =
        has_beta ? *p.beta.address<float>({chunk.batch, chunk.first + thread, head}) : 0;

    Strip u = load_values(stream.next(), terms, rows);
    if (p.delta_rule) {
      Strip residual;
      read_state(residual);
      if (thread < kTile) memory.beta[thread] = beta;
      Tile* inverse = stream.next();
      for_each(residual, kTile, [&](float& x, Cell cell) {
        x = memory.beta[cell.column] * (u.x[cell.n][cell.i] - x);
      });
      u = {};
      accumulate<Right::kLowerTransposed, Most>(u, residual, inverse, terms, {rows, rows});
      if (p.u.present()) store_strips(chunk.tokens(p.u).columns_from(value), u, 1, memory.stage);
    }

    Strip o;
    accumulate<Right::kLowerTransposed, Most>(o, u, stream.next(), terms, {rows, rows});
    read_state(o);
#pragma unroll
    for (int i = 0; i < kKeysEach; ++i) memory.decay[i * kThreads + thread] = decay[i];
    store_strips(chunk.tokens(p.o).columns_from(value), o, p.scale, memory.stage);

#pragma unroll kUnrolled
    for (int s = 0; s < Slices; ++s) {
      if (keys(s) <= 0) continue;
      for_each(state[s], kTile,
               [&](float& x, Cell cell) { x *= memory.decay[s * kTile + cell.column]; });
      accumulate<Right::kPlain, Most>(state[s], u, stream.next(), terms, {rows, keys(s)});
    }
  }
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET
