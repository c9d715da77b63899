// How the flash kernels bring tiles in from global memory, and take their results out.
#pragma once

#include "kernels/device/runs.hpp"
#include "kernels/device/tiles.hpp"

namespace attncheck::inline ATTNCHECK_TARGET::flash {

// One thread's part in copying the rows of a packed view, tile after tile. It keeps its place, so
// that a tile without padding costs one addition for each copy.
template <int Threads, class T, int Columns>
struct Feed {
  static constexpr int kChunks = Columns / 8;
  static constexpr int kStep = Threads / kChunks;  // rows that the block copies at once

  const View& from;
  int width;  // the columns to fill, with zeros past the view's own
  const T* source;

  ATTNCHECK_DEVICE static unsigned own_row() {
    return static_cast<unsigned>(thread_index()) % Threads / kChunks;
  }
  ATTNCHECK_DEVICE static int own_column() { return (thread_index() & (kChunks - 1)) * 8; }

  ATTNCHECK_DEVICE Feed(const View& view, Row first, bool fill_all_columns)
      : from(view),
        width(fill_all_columns ? Columns : (view.columns() + kPiece - 1) / kPiece * kPiece),
        source(view.address<T>({first.batch, first.token + own_row(), first.head}) + own_column()) {
  }

  // Starts to copy the next `rows` rows, and pads their last piece with zeros.
  template <int Rows>
  ATTNCHECK_DEVICE void load(SharedTile<T, Rows, Columns>& tile, int rows) {
    static_assert(Rows % kStep == 0);
    if (rows == Rows && from.columns() == Columns) {
#pragma unroll
      for (int row = 0; row < Rows; row += kStep, source += kStep * from.stride[1]) {
        cp_async(tile.in_piece(row / 8 * 8, 0, own_row() + row % 8, own_column()), source, 16);
      }
      return;
    }
    const int row_bytes =
        count_below(from.columns(), own_column(), 8) * static_cast<int>(sizeof(T));
    const int padded_rows = own_column() < width ? (rows + kPiece - 1) / kPiece * kPiece : 0;
    const T* next = source;
#pragma unroll 1
    for (int row = own_row(); row < padded_rows; row += kStep, next += kStep * from.stride[1]) {
      const int bytes = row < rows ? row_bytes : 0;
      cp_async(tile.at(row, own_column()), bytes > 0 ? next : from.data, bytes);
    }
    source += rows * from.stride[1];
  }
};

// Shared memory through which each warp turns a strip of its results into runs.
template <int Warps, int Columns>
struct Outlet {
  Run<float> runs[Warps][kPiece][Columns / kRun + 1];  // The spare run staggers the rows' banks.
};

// Takes over the shared memory that held `Tiles`. Every thread of the block must call it.
template <int Warps, int Columns, class Tiles>
ATTNCHECK_DEVICE Outlet<Warps, Columns>& open_outlet(Tiles& /*spent*/) {
  static_assert(sizeof(Outlet<Warps, Columns>) <= sizeof(Tiles));
  block_barrier();  // No warp still reads the tiles.
  return shared_memory<Outlet<Warps, Columns>>();
}

// Writes the part of a warp's strip that lies inside `to`, when its corner is at `first`, `column`.
template <int Warps, int Columns>
ATTNCHECK_DEVICE void store_strip(Outlet<Warps, Columns>& outlet, const View& to, Row first,
                                  int column, Accumulator<Columns>& strip) {
  constexpr int kRuns = Columns / kRun;
  const int rows = count_below(to.shape[1], first.token, kPiece);
  if (rows == 0) return;
  auto& runs = outlet.runs[warp_index()];
  for_each(strip, Columns,
           [&](float x, Cell cell) { runs[cell.row][cell.n].x[cell.column % kRun] = x; });
  warp_barrier();
  const int run = lane_index() % kRuns;
  column += run * kRun;
#pragma unroll 1
  for (int row = lane_index() / kRuns; row < rows && column < to.columns();
       row += kWarpSize / kRuns) {
    store_run(to, {first.batch, first.token + row, first.head}, column, runs[row][run]);
  }
  warp_barrier();
}

}  // namespace attncheck::inline ATTNCHECK_TARGET::flash
