// Matrix products of a few lines with many rows of an input. An element's terms are always added in
// the same order, wherever it lies.
#pragma once

#include <vector>

#include "reference/softmax/tiling/grid.hpp"

namespace attncheck::simd {

// Some rows of an input, side by side: the columns of a tile.
struct Columns {
  explicit Columns(std::vector<Range> parts);

  std::vector<Range> ranges;
  std::vector<int64_t> rows;

  [[nodiscard]] int64_t size() const { return std::ssize(rows); }
};

// How an input's elements enter a product.
struct Form {
  enum Kind { value, size, squared_size };

  Kind kind = value;
  double floor = 0;  // the least size of what is not 0
  double scale = 1;  // applied before squaring

  [[nodiscard]] bool is_plain() const { return kind == value && scale == 1; }
  Pack operator()(Pack x) const {
    if (kind == value) return scale * x;
    const Pack magnitude = x != 0 ? scale * max(abs(x), floor) : 0;
    return kind == size ? magnitude : square(magnitude);
  }
};

// scale · a[lines] · form(b[columns])ᵀ, summed over `channels`. The last pack is filled with 0.
Grid times_transposed(const Grid& a, Range lines, const Grid& b, const Columns& columns,
                      Range channels, double scale = 1, Form form = {});

// x · form(b[columns]). Only the packs that hold `channels` are computed.
Grid times(const Grid& x, const Grid& b, const Columns& columns, Range channels, Form form = {});

// As many rows of an input as stay in the cache while several products use them.
struct Block {
  Range rows;
  int64_t column;  // of the first one
  bool ends_range;
};

inline constexpr int64_t kBlockRows = 256;
std::vector<Block> blocks_of(const Columns& columns);

// sum += x · form(b) over one block, for the first `lines` lines.
void add_product(Grid& sum, const Grid& x, int64_t lines, const Grid& b, const Block& block,
                 Range channels, Form form);
void add_product(FloatGrid& sum, const FloatGrid& x, int64_t lines, const FloatGrid& b,
                 const Block& block);

// A running sum is followed exactly at every kChunk-th term.
inline constexpr int64_t kChunk = 64;

// The product x · b, and what became of its running sums on the way.
struct Trace {
  // Unless it `follows` them, there is only the total.
  Trace(int64_t lines, int64_t width, bool follows);
  void add(const Grid& x, const Grid& b, const Block& block);

  Grid total;
  Grid highest;
  Grid lowest;
  Grid chunk_energy;  // Σ (a chunk's sum)²
};

}  // namespace attncheck::simd
