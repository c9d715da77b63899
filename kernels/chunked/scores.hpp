// The forward pass over each chunk by itself: decayed queries and keys, scores, and the inverse.
#pragma once

#include "kernels/chunked/operands.hpp"
#include "kernels/device/occupancy.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

// A lane's share of 16 tokens and 32 channels: one run of each of two tokens. A dot product may
// take its channels in any order, so these serve as two pieces without passing between lanes.
struct Band {
  Run half[2];
};

inline constexpr int kBandChannels = kQuad * kRun;
inline constexpr int kBandPieces = kBandChannels / kPiece;

ATTNCHECK_DEVICE int band_row(int half) {
  return warp_index() * kPiece + half * 8 + lane_index() / kQuad;
}

template <int Most>
struct ScoresMemory {
  Stage dots[2];                                     // of each reader's query i and the key j
  Split<Most> keys[kWarps][kBandPieces][kWarpSize];  // as left operands
  float sums[kTile];                                 // G, where all channels share it
  float beta[kTile];

  ATTNCHECK_DEVICE Gates shared_gates(int rows, bool by_channel) {
    return {{.data = sums, .element = Element::kFloat, .rows = rows, .row_stride = 1}, by_channel};
  }
};

ATTNCHECK_DEVICE Run operator*(Run a, const Run& b) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) a.x[i] *= b.x[i];
  return a;
}

template <int Most>
ATTNCHECK_DEVICE Split<Most> left_piece(const Band& x, const Band& factors, int piece, int terms) {
  Run run;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int half = i / 2 % 2;
    const int c = 4 * piece + i / 4 * 2 + i % 2;
    run.x[i] = x.half[half].x[c] * factors.half[half].x[c];
  }
  return split<Most>(run, terms);
}

// The transpose, as a right operand.
template <int Most>
ATTNCHECK_DEVICE Split<Most> transposed(Split<Most> x) {
#pragma unroll
  for (Fragment& f : x.term) f = {{f.pair[0], f.pair[2], f.pair[1], f.pair[3]}};
  return x;
}

// G of the lane's channels, where each has a gate of its own.
struct BandSums {
  const float* first;
  int64_t row_stride;
  Band own;

  ATTNCHECK_DEVICE Run of_token(int row) const { return load_floats(first + row * row_stride); }
};

// The decay between each token of a band and its pivot.
ATTNCHECK_DEVICE Band band_factors(const Gates& shared, const BandSums& sums, int pivots) {
  const int rows = shared.sums.rows;
  Band factors;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = smaller(band_row(half), rows - 1);
    Run& run = factors.half[half];
    if (!shared.by_channel || pivots == kNoPivot) {
      const float factor = shared.about_pivot(row, 0, pivots);
#pragma unroll
      for (float& x : run.x) x = factor;
      continue;
    }
    const int pivot = pivot_of(row, pivots, rows);
    const Run other = pivot < 0 ? Run{} : sums.of_token(pivot);
    // The difference of the sums, with this sign, is never positive.
    const float sign = row > pivot ? 1 : -1;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      run.x[i] = decay_between(sign * other.x[i], sign * sums.own.half[half].x[i]);
    }
  }
  return factors;
}

// dots[i][j] += query[i] . key[j], for the warp's tokens i and the pairs of one level.
template <int Most>
ATTNCHECK_DEVICE void add_level(const Params& p, int rows, Level level, const Band& q,
                                const Band& k, const Band& factors) {
  auto& memory = shared_memory<ScoresMemory<Most>>();
  const int terms = terms_of<Most>(p);
  const int warp = warp_index();
  const int lane = lane_index();
  Split<Most> queries[2][kBandPieces];
#pragma unroll
  for (int piece = 0; piece < kBandPieces; ++piece) {
    const Split<Most> keys = left_piece<Most>(k, factors, piece, terms);
    memory.keys[warp][piece][lane] = keys;
    queries[kQueries][piece] = transposed(left_piece<Most>(q, factors, piece, terms));
    queries[kKeys][piece] = transposed(keys);
  }
  const bool across_warps = level.high > kPiece;
  if (across_warps) block_barrier();  // The keys are whole.
#pragma unroll 1
  for (int other = 0; other <= warp && warp * kPiece < rows; ++other) {
    const int apart = (other ^ warp) * kPiece;
    if (apart >= level.high || apart + kPiece <= level.low) continue;
    const Split<Most> keys[] = {memory.keys[other][0][lane], memory.keys[other][1][lane]};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (r >= count_readers(p)) continue;
      Accumulator<kPiece> dots;
#pragma unroll
      for (int piece = 0; piece < kBandPieces; ++piece) {
        multiply(dots, 0, keys[piece], queries[r][piece], terms);
      }
      // Rows are keys and columns are queries. Pairs with j > i are dropped later.
      for_each(dots, kPiece, [&](float x, Cell cell) {
        if (level.low > (apart | (cell.row ^ cell.column))) return;
        if (level.high <= (cell.row ^ cell.column)) return;
        memory.dots[r].x[warp * kPiece + cell.column][other * kPiece + cell.row] += x;
      });
    }
  }
  if (across_warps) block_barrier();  // No warp still reads them.
}

// Reads q, k and G once, band by band, for the sweep's decayed operands and for the dot products.
template <int Most>
ATTNCHECK_DEVICE void read_bands(const Forward& f, const Chunk& chunk, const Gates& shared) {
  const Params& p = f.core;
  const Matrix queries = chunk.tokens(p.q);
  const Matrix keys = chunk.tokens(p.k);
  const Matrix all_sums = chunk.tokens(p.gate_sums);
#pragma unroll 1
  for (int first = 0; first < keys.columns; first += kBandChannels) {
    const int column = first + lane_index() % kQuad * kRun;
    Fetched fetched[2][2];
    BandSums sums{&all_sums.at<float>(0, column < all_sums.columns ? column : 0),
                  all_sums.row_stride};
    Band q, k;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      fetched[half][0] = fetch(queries, band_row(half), column);
      fetched[half][1] = fetch(keys, band_row(half), column);
      if (!shared.by_channel) continue;
      sums.own.half[half] = sums.of_token(smaller(band_row(half), chunk.rows - 1));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      q.half[half] = widen(fetched[half][0]);
      k.half[half] = widen(fetched[half][1]);
    }
    const auto store = [&](const View& operand, const Band& x, const Band& factors) {
      const Packed to = packed(p, chunk, operand);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!keys.holds(band_row(half), column)) continue;
        to.store<Most>(band_row(half), column, x.half[half] * factors.half[half],
                       terms_of<Most>(p));
      }
    };
    const Band from_start = band_factors(shared, sums, kChunkStart);
    store(f.operands.queries, q, from_start);
    if (p.delta_rule) store(f.operands.reading_keys, k, from_start);
    store(f.operands.writing_keys, k, band_factors(shared, sums, kChunkEnd));
#pragma unroll 1
    for (Level level = level_from(kWithDiagonal, shared); level.low < smaller(chunk.rows, kTile);
         level = level_from(level.high, shared)) {
      add_level<Most>(p, chunk.rows, level, q, k, band_factors(shared, sums, level.pivots(shared)));
    }
  }
}

// solved = (I + lower)^-1, by forward substitution in fp32. A thread solves one column, eight rows
// at a time. Its warp starts together, so that all lanes read the same elements of `lower`.
ATTNCHECK_DEVICE void invert(Stage& solved, const Stage& lower, int rows) {
  const int column = thread_index();
  const int start = warp_index() * kWarpSize;
#pragma unroll 1
  for (int first = start; first < rows; first += kRun) {
    Run x;
#pragma unroll
    for (int i = 0; i < kRun; ++i) x.x[i] = first + i == column ? 1 : 0;
#pragma unroll 1
    for (int known = start; known < first; known += kRun) {
      Run above;
#pragma unroll
      for (int j = 0; j < kRun; ++j) above.x[j] = solved.x[known + j][column];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const Run row = lower.run(first + i, known);
#pragma unroll
        for (int j = 0; j < kRun; ++j) x.x[i] -= row.x[j] * above.x[j];
      }
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const Run row = lower.run(first + i, first);
#pragma unroll
      for (int j = 0; j < i; ++j) x.x[i] -= row.x[j] * x.x[j];
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) solved.x[first + i][column] = x.x[i];
  }
}

// Calls use(row, column, run) on the thread's runs of value(stage[i][j], i, j), which are 0 outside
// the lower triangle from `low` on.
template <class Value, class Use>
ATTNCHECK_DEVICE void each_lower_run(const Stage& stage, Extent used, int low, Value value,
                                     Use use) {
  each_run(used, [&](int row, int column) {
    Run run = stage.run(row, column);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int j = smaller(column + i, row);
      const float x = value(run.x[i], row, j);
      run.x[i] = column + i + low <= row ? x : 0;
    }
    use(row, column, run);
  });
}

// How many blocks share a multiprocessor of an H200. More would spill registers.
constexpr int resident_blocks(int most, bool channels) {
  if (most > 1) return 2;
  return channels ? 4 : 5;
}

// scores[i][j] = sum over c of query[i][c] k[j][c] e^(G[i][c] - G[j][c]), for each reader, and
// T = (I + diag(beta) overlaps)^-1. A variant without `Channels` takes no gate for each channel.
template <int Most, bool Channels>
static ATTNCHECK_KERNEL void ATTNCHECK_LAUNCH_BOUNDS(kThreads, resident_blocks(Most, Channels))
    scores_kernel(const Forward f) {
  const Params& p = f.core;
  const Chunk chunk = assigned_chunk(p);
  if (chunk.rows == 0) return;
  auto& memory = shared_memory<ScoresMemory<Most>>();
  const int terms = terms_of<Most>(p);
  const Extent square{chunk.rows, f.operands.scores.columns()};
  if (const int t = thread_index(); t < chunk.rows) {
    memory.sums[t] = chunk.tokens(p.gate_sums).at<float>(t, 0);
    memory.beta[t] = chunk.tokens(p.beta)(t);
  }
  for (int c = thread_index(); c < p.k.columns(); c += kThreads) {
    decays_of(f, chunk)[c] = gates_of(p, chunk).across_chunk(c);
  }
  each_run(square, [&](int row, int column) {
    for (int r = 0; r < count_readers(p); ++r) memory.dots[r].set(row, column, {});
  });
  if (f.operands.values.data != p.v.data) {
    const Matrix v = chunk.tokens(p.v);
    const Packed to = packed(p, chunk, f.operands.values);
    for (int value = 0; value < v.columns; value += kTile) {
      each_run({v.rows, v.columns - value}, [&](int row, int column) {
        to.store<Most>(row, value + column, widen(fetch(v, row, value + column)), terms);
      });
    }
  }
  block_barrier();  // The gates and the zeros are there.
  const Gates shared = memory.shared_gates(chunk.rows, Channels && p.by_channel);
  read_bands<Most>(f, chunk, shared);
  block_barrier();  // The dot products are whole.

#pragma unroll 1
  for (int r = 0; r < count_readers(p); ++r) {
    const Reader reader = reader_of(p, chunk, r);
    const Packed scores = packed(p, chunk, f.operands.scores);
    each_lower_run(
        memory.dots[r], square, reader.low,
        [&](float x, int i, int j) { return x * shared.of_pair(i, j); },
        [&](int row, int column, Run run) {
          store_run(reader.scores, row, column, run);
          if (r == kQueries) return scores.store<Most>(row, column, run, terms);
#pragma unroll
          for (float& x : run.x) x *= memory.beta[row];
          memory.dots[kKeys].set(row, column, run);
        });
  }
  if (!p.delta_rule) return;
  block_barrier();  // The system is whole.
  invert(memory.dots[kQueries], memory.dots[kKeys], chunk.rows);
  block_barrier();  // So is its inverse.
  const Matrix kept = chunk.tokens(p.inverse);
  const Packed inverse = packed(p, chunk, f.operands.inverse);
  each_lower_run(
      memory.dots[kQueries], square, kWithDiagonal, [](float x, int, int) { return x; },
      [&](int row, int column, const Run& run) {
        store_run(kept, row, column, run);
        inverse.store<Most>(row, column, run, terms);
      });
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET
