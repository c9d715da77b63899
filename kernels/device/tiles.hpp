// Tiles in shared memory and in a warp's registers, and their products on the tensor cores.
//
// Each function takes the extent that is in use, and works in 16x16 pieces up to that extent. The
// rest of a tile is neither written nor read.
#pragma once

#include "kernels/device/view.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {

inline constexpr int kPiece = 16;  // also the number of rows that a warp holds

struct Extent {
  int rows;
  int columns;
};

template <class T, int Rows, int Columns>
struct SharedTile {
  static constexpr int kChunks = Columns / 8;  // of 16 bytes, in a row

  alignas(128) T data[Rows * Columns];

  // A row's chunks are permuted, so that the 8 rows of an ldmatrix fall into different banks.
  ATTNCHECK_DEVICE T* at(unsigned row, unsigned column) {
    const unsigned swizzle = kChunks >= 8 ? row % 8 : row * kChunks / 8 % kChunks;
    return data + row * Columns + (column ^ (swizzle * 8));
  }

  // Element (r, c) of the piece at (row, column). The permutation repeats every 8 rows and 64
  // columns, so most of a piece's place becomes a constant offset, which costs no register.
  ATTNCHECK_DEVICE T* in_piece(unsigned row, unsigned column, unsigned r, unsigned c) {
    return anchored(at(r, column % 64 + c)) + row * Columns + column / 64 * 64;
  }
};

// Starts to copy `rows` rows of a packed view, from `first` on, and pads the last pieces with
// zeros. All `Threads` threads of the block take part.
template <int Threads, class T, int Rows, int Columns>
ATTNCHECK_DEVICE void load_async(SharedTile<T, Rows, Columns>& tile, const View& from, Row first,
                                 int rows) {
  constexpr int kChunks = Columns / 8;
  const int thread = thread_index();
  const int column = thread % kChunks * 8;
  if (column / kPiece * kPiece >= from.columns()) return;
  const int row_bytes = count_below(from.columns(), column, 8) * static_cast<int>(sizeof(T));
  const T* origin = from.address<T>(first);
  for (int row = thread / kChunks; row / kPiece * kPiece < rows; row += Threads / kChunks) {
    const int bytes = row < rows ? row_bytes : 0;
    const T* source = bytes > 0 ? origin + row * from.stride[1] + column : origin;
    cp_async(tile.at(row, column), source, bytes);
  }
}

// 16 x Columns in fp32, across a warp. x[n] is the accumulator of the mma for columns 8 n on.
template <int Columns>
struct Accumulator {
  float x[Columns / 8][4] = {};
};

// 16 x Columns in T, across a warp, as the left operand of a product.
template <class T, int Columns>
struct Operand {
  Fragment piece[Columns / kPiece];
};

// Where an element of an Accumulator lies. A lane holds parts of two rows, which it shares with
// the three other lanes of its quad.
struct Cell {
  int row;
  int column;
  int half;  // row / 8
  int n;     // the element is x[n][i]
  int i;
};

inline constexpr int kQuad = 4;

// Calls visit(element, cell) on this lane's elements of the pieces that hold `columns` columns.
template <int Columns, class Visit>
ATTNCHECK_DEVICE void for_each(Accumulator<Columns>& tile, int columns, Visit visit) {
  const int lane = lane_index();
#pragma unroll
  for (int n = 0; n < Columns / 8; ++n) {
    if (n / 2 * kPiece >= columns) continue;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      visit(tile.x[n][i], Cell{.row = lane / kQuad + i / 2 * 8,
                               .column = n * 8 + lane % kQuad * 2 + i % 2,
                               .half = i / 2,
                               .n = n,
                               .i = i});
    }
  }
}

// Two neighbouring accumulators have the layout of one left operand, so no lane needs another's.
template <class T, int Columns>
ATTNCHECK_DEVICE Operand<T, Columns> round_to_operand(const Accumulator<Columns>& tile,
                                                      int columns) {
  Operand<T, Columns> operand{};
#pragma unroll
  for (int n = 0; n < Columns / 8; ++n) {
    if (n / 2 * kPiece >= columns) continue;
    operand.piece[n / 2].pair[n % 2 * 2] = round_to_pair<T>(tile.x[n][0], tile.x[n][1]);
    operand.piece[n / 2].pair[n % 2 * 2 + 1] = round_to_pair<T>(tile.x[n][2], tile.x[n][3]);
  }
  return operand;
}

// The row that a lane names to ldmatrix, for a piece whose 8x8 quarters come column by column ...
template <class Tile>
ATTNCHECK_DEVICE const void* quarters_down(Tile& tile, int row, int column, unsigned lane) {
  return tile.in_piece(row, column, lane % 16, lane / 16 * 8);
}

// ... or row by row.
template <class Tile>
ATTNCHECK_DEVICE const void* quarters_across(Tile& tile, int row, int column, unsigned lane) {
  return tile.in_piece(row, column, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8);
}

// Adds the product of two pieces to the columns from 16 `piece` on.
template <class T, int Columns>
ATTNCHECK_DEVICE void multiply_pieces(Accumulator<Columns>& c, int piece, const Fragment& a,
                                      const Fragment& b) {
  mma<T>(c.x[2 * piece], a, b.pair[0], b.pair[1]);
  mma<T>(c.x[2 * piece + 1], a, b.pair[2], b.pair[3]);
}

// C[m] += A[a_row + 16 m : a_row + 16 m + 16] B^T, where `used` is the extent of B. Each piece of
// B is read once for all the strips.
template <int Strips, class T, int RowsA, int RowsB, int Depth>
ATTNCHECK_DEVICE void add_products_transposed(Accumulator<RowsB>* c, SharedTile<T, RowsA, Depth>& a,
                                              int a_row, SharedTile<T, RowsB, Depth>& b,
                                              Extent used) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < Depth; k += kPiece) {
    if (k >= used.columns) continue;
    Fragment left[Strips];
#pragma unroll
    for (int m = 0; m < Strips; ++m) {
      left[m] = ldmatrix(quarters_down(a, a_row + m * kPiece, k, lane));
    }
#pragma unroll
    for (int n = 0; n < RowsB; n += kPiece) {
      if (n >= used.rows) continue;
      const Fragment right = ldmatrix(quarters_across(b, n, k, lane));
#pragma unroll
      for (int m = 0; m < Strips; ++m) multiply_pieces<T>(c[m], n / kPiece, left[m], right);
    }
  }
}

// A[a_row : a_row + 16] B^T
template <class T, int RowsA, int RowsB, int Depth>
ATTNCHECK_DEVICE Accumulator<RowsB> product_transposed(SharedTile<T, RowsA, Depth>& a, int a_row,
                                                       SharedTile<T, RowsB, Depth>& b,
                                                       Extent used) {
  Accumulator<RowsB> c;
  add_products_transposed<1>(&c, a, a_row, b, used);
  return c;
}

// C[m] += A[m] B[:, b_column : b_column + Columns], where `used` is the extent of that part of B.
template <int Strips, class T, int Columns, int Depth, int ColumnsB>
ATTNCHECK_DEVICE void add_products(Accumulator<Columns>* c, const Operand<T, Depth>* a,
                                   SharedTile<T, Depth, ColumnsB>& b, int b_column, Extent used) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < Depth; k += kPiece) {
    if (k >= used.rows) continue;
#pragma unroll
    for (int n = 0; n < Columns; n += kPiece) {
      if (n >= used.columns) continue;
      const Fragment right = ldmatrix_trans(quarters_down(b, k, b_column + n, lane));
#pragma unroll
      for (int m = 0; m < Strips; ++m) {
        multiply_pieces<T>(c[m], n / kPiece, a[m].piece[k / kPiece], right);
      }
    }
  }
}

template <class T, int Columns, int Depth, int ColumnsB>
ATTNCHECK_DEVICE void add_product(Accumulator<Columns>& c, const Operand<T, Depth>& a,
                                  SharedTile<T, Depth, ColumnsB>& b, int b_column, Extent used) {
  add_products<1>(&c, &a, b, b_column, used);
}

// tile[row : row + 16] = operand
template <class T, int Rows, int Columns>
ATTNCHECK_DEVICE void store_operand(SharedTile<T, Rows, Columns>& tile, int row,
                                    const Operand<T, Columns>& operand, int columns) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < Columns; k += kPiece) {
    if (k >= columns) continue;
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      store_pair(tile.in_piece(row + m % 2 * 8, k, lane / kQuad, lane % kQuad * 2 + m / 2 * 8),
                 operand.piece[k / kPiece].pair[m]);
    }
  }
}

// tile[: rows, column : column + 16]^T
template <class T, int Rows, int Columns>
ATTNCHECK_DEVICE Operand<T, Rows> load_transposed(SharedTile<T, Rows, Columns>& tile, int column,
                                                  int rows) {
  const int lane = lane_index();
  Operand<T, Rows> operand{};
#pragma unroll
  for (int k = 0; k < Rows; k += kPiece) {
    if (k >= rows) continue;
    operand.piece[k / kPiece] = ldmatrix_trans(quarters_across(tile, k, column, lane));
  }
  return operand;
}

// Calls write(address, element) on the elements of `tile` that lie inside `to`, a view of T, when
// the tile's corner is at `first`, `column`.
template <class T, int Columns, class Write>
ATTNCHECK_DEVICE void write_tile(const View& to, Row first, int column, Accumulator<Columns>& tile,
                                 Write write) {
  const int rows = count_below(to.shape[1], first.token, kPiece);
  const int columns = count_below(to.columns(), column, Columns);
  const int64_t corner = to.offset(first, column);
  for_each(tile, columns, [&](float x, Cell cell) {
    if (cell.row >= rows || cell.column >= columns) return;
    const int64_t offset = corner + cell.row * to.stride[1] + cell.column * to.stride[3];
    write(static_cast<T*>(to.data) + offset, x);
  });
}

// Rounds once, into the view's own dtype.
template <int Columns>
ATTNCHECK_DEVICE void store_tile(const View& to, Row first, int column,
                                 Accumulator<Columns>& tile) {
  if (to.element == Element::kHalf) {
    write_tile<Half>(to, first, column, tile, [](Half* at, float x) { *at = round_to<Half>(x); });
  } else if (to.element == Element::kBfloat16) {
    write_tile<Bfloat16>(to, first, column, tile,
                         [](Bfloat16* at, float x) { *at = round_to<Bfloat16>(x); });
  } else {
    write_tile<float>(to, first, column, tile, [](float* at, float x) { *at = x; });
  }
}

}  // namespace attncheck::inline ATTNCHECK_TARGET
