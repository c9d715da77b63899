// Matrix products of a few lines with many rows of an input.
#pragma once

#include <vector>

#include "reference/softmax/bounds/inputs.hpp"
#include "reference/softmax/tiling/grid.hpp"

namespace attncheck::softmax {

// Some rows of an input, side by side: the columns of a tile.
struct Columns {
  explicit Columns(std::vector<Range> parts);

  std::vector<Range> ranges;
  std::vector<int64_t> rows;

  [[nodiscard]] int64_t size() const { return std::ssize(rows); }
  // One line with entry(row) for each column.
  template <class Entry>
  [[nodiscard]] Grid gather(Entry entry) const {
    Grid line = Grid::zeros(1, size());
    std::ranges::transform(rows, line.row(0).data(), entry);
    return line;
  }
};

// scale · a[lines] · form(b[columns])ᵀ, summed over `channels`. The last pack is filled with 0.
Grid times_transposed(const Grid& a, Range lines, const Grid& b, const Columns& columns,
                      Range channels, double scale = 1, Form form = {});

// x · form(b[columns]). Only the packs that hold `channels` are computed.
Grid times(const Grid& x, const Grid& b, const Columns& columns, Range channels, Form form);

// x · b[columns] in fp32, and how many roundings a term can pass through in it.
FloatGrid times(const FloatGrid& x, const FloatGrid& b, const Columns& columns);
int64_t roundings_in_product(const Columns& columns);

// The product x · b[columns], and what became of its running sums on the way.
struct Trace {
  // Unless it `follows` them, there is only the total.
  Trace(const Grid& x, const Grid& b, const Columns& columns, bool follows);

  Grid total;
  Grid highest;
  Grid lowest;
  Grid chunk_energy;  // Σ (a chunk's sum)²
  Grid range_energy;  // Σ (a range's sum)², where there are several
};

}  // namespace attncheck::softmax
