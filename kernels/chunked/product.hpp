// The one matrix product of the backward pass: a block of four warps forms up to 64 x 64 results.
//
// An operand is anything with `rows`, `columns` and a call (row, column) that gives 0 outside them.
// Each of its elements enters the tensor cores as a sum of `terms` bf16 numbers, of 8 bits each.
#pragma once

#include "kernels/chunked/matrix.hpp"
#include "kernels/device/tiles.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

inline constexpr int kWarps = kTile / kPiece;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kMostTerms = 3;

using Tile = SharedTile<Bfloat16, kTile, kTile>;

// The odd pitch puts the rows of a column into different banks.
struct Scratch {
  float first[kTile][kTile + 1];
  float second[kTile][kTile + 1];
};

// Shared memory holds a tile for each term of two operands and then, in some kernels, a Scratch.
constexpr size_t operand_bytes(int terms) { return sizeof(Tile) * 2 * terms; }
static_assert(operand_bytes(kMostTerms) + sizeof(Scratch) <= kMaxSharedBytes);

ATTNCHECK_DEVICE Scratch& scratch_memory(int terms) {
  return *reinterpret_cast<Scratch*>(&shared_memory<Tile>() + 2 * terms);
}

// A result in fp32. Warp w holds the rows from 16 w on.
struct Sum {
  int rows;
  int columns;
  Accumulator<kTile> cells = {};

  ATTNCHECK_DEVICE float& operator[](Cell cell) { return cells.x[cell.n][cell.i]; }
};

// Calls visit(element, cell) on this thread's elements. A cell's row counts from the block's first.
// The visits are long, so unlike for_each it is a real loop, and a Sum lives in local memory.
template <class Visit>
ATTNCHECK_DEVICE void each(Sum& sum, Visit visit) {
  const int row = warp_index() * kPiece + lane_index() / kQuad;
  const int column = lane_index() % kQuad * 2;
  if (row >= sum.rows) return;
#pragma unroll 1
  for (int index = 0; index / 4 * 8 < sum.columns; ++index) {
    const int n = index / 4;
    const int i = index % 4;
    const Cell cell{row + i / 2 * 8, column + n * 8 + i % 2, i / 2, n, i};
    if (cell.row < sum.rows && cell.column < sum.columns) visit(sum[cell], cell);
  }
}

ATTNCHECK_DEVICE void add(Sum& sum, Sum part, float factor) {
  each(part, [&](float x, Cell cell) { sum[cell] += factor * x; });
}

ATTNCHECK_DEVICE void store(const Matrix& to, Sum sum) {
  each(sum, [&](float x, Cell cell) { to.store(cell.row, cell.column, x); });
}

// What a product takes x to be. Beyond one term, the difference is too small to matter.
ATTNCHECK_DEVICE float as_multiplied(int terms, float x) {
  return terms == 1 ? to_float(round_to<Bfloat16>(x)) : x;
}

// Keeps the largest fp32 numbers from rounding to infinity. The next term takes the rest.
ATTNCHECK_DEVICE float within_bf16(float x) {
  return smaller(larger(x, -0x1.fep127F), 0x1.fep127F);
}

// The next term of two neighbours, which keep what it leaves.
ATTNCHECK_DEVICE uint32_t take_term(float& low, float& high, bool last) {
  if (last) return round_to_pair<Bfloat16>(low, high);
  const uint32_t pair = round_to_pair<Bfloat16>(within_bf16(low), within_bf16(high));
  low -= to_float(Bfloat16{static_cast<uint16_t>(pair)});
  high -= to_float(Bfloat16{static_cast<uint16_t>(pair >> 16)});
  return pair;
}

// Rounds the part of `from` that starts at `first` into tiles[0 : terms], padded with zeros.
template <class From>
ATTNCHECK_DEVICE void load_terms(Tile* tiles, int terms, const From& from, Extent first) {
  const int rows = smaller(kTile, from.rows - first.rows);
  const int column = lane_index() * 2;
  if (first.columns + column / kPiece * kPiece >= from.columns) return;
#pragma unroll 1
  for (int row = warp_index(); row / kPiece * kPiece < rows; row += kWarps) {
    float low = from(first.rows + row, first.columns + column);
    float high = from(first.rows + row, first.columns + column + 1);
#pragma unroll 1
    for (int term = 0; term < terms; ++term) {
      store_pair(tiles[term].at(row, column), take_term(low, high, term + 1 == terms));
    }
  }
}

enum class Form { kAB, kAtB, kABt };  // t transposes

// Block-diagonal structure, in aligned groups of this many rows: of A, whose other elements are 0,
// and of the result, whose other elements nobody reads.
struct Groups {
  int of_a = kTile;
  int of_result = kTile;
};

template <Form F>
ATTNCHECK_DEVICE void multiply_tiles(Accumulator<kTile>& sum, Tile& a, Tile& b, Extent of_b,
                                     Groups groups) {
  const int lane = lane_index();
  const int m = warp_index() * kPiece;
#pragma unroll 1
  for (int k = 0; k < of_b.rows; k += kPiece) {
    if ((m ^ k) >= groups.of_a) continue;
    const Fragment left = F == Form::kAtB ? ldmatrix_trans(quarters_across(a, k, m, lane))
                                          : ldmatrix(quarters_down(a, m, k, lane));
#pragma unroll
    for (int n = 0; n < kTile; n += kPiece) {
      if (n >= of_b.columns || (m ^ n) >= groups.of_result) continue;
      const Fragment right = F == Form::kABt ? ldmatrix(quarters_across(b, n, k, lane))
                                             : ldmatrix_trans(quarters_down(b, k, n, lane));
      multiply_pieces<Bfloat16>(sum, n / kPiece, left, right);
    }
  }
}

// The whole block calls it. It opens with a barrier, so the operands may be what the block has just
// stored, and has read them when it returns, so the result may be stored over them.
template <Form F, class A, class B>
ATTNCHECK_DEVICE Sum product(int terms, const A& a, const B& b, Groups groups = {}) {
  Tile* left = &shared_memory<Tile>();
  Tile* right = left + terms;
  const int depth = F == Form::kAtB ? a.rows : a.columns;
  const int rows = F == Form::kAtB ? a.columns : a.rows;
  const int columns = F == Form::kABt ? b.rows : b.columns;
  Accumulator<kTile> sum;
#pragma unroll 1
  for (int k = 0; k < depth; k += kTile) {
    block_barrier();  // No warp still reads the tiles.
    load_terms(left, terms, a, F == Form::kAtB ? Extent{k, 0} : Extent{0, k});
    load_terms(right, terms, b, F == Form::kABt ? Extent{0, k} : Extent{k, 0});
    block_barrier();  // The tiles are whole.
    if (warp_index() * kPiece >= rows) continue;
    // Terms i and j give about 2^-8(i + j) of the result. The smallest that count go first.
#pragma unroll 1
    for (int order = terms - 1; order >= 0; --order) {
#pragma unroll 1
      for (int i = 0; i <= order; ++i) {
        multiply_tiles<F>(sum, left[i], right[order - i], {smaller(kTile, depth - k), columns},
                          groups);
      }
    }
  }
  return {rows, columns, sum};
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET
