// A matrix whose rows are whole, aligned packs.
#pragma once

#include <type_traits>

#include "reference/softmax/tiling/pack.hpp"

namespace attncheck::softmax {

inline constexpr int64_t kCacheLine = 64;

template <class P>
using Element = std::conditional_t<std::is_same_v<P, Pack>, double, float>;

// How many packs hold that many elements.
template <class P = Pack>
constexpr int64_t packs_for(int64_t elements) {
  return (elements * int64_t{sizeof(Element<P>)} + kPackBytes - 1) / kPackBytes;
}

template <class P>
class GridOf {
 public:
  GridOf() = default;
  // Its elements are not set. Rows lie an odd number of cache lines apart, or a column would crowd
  // into a few of the cache's sets.
  GridOf(int64_t rows, int64_t columns)
      : columns_(columns), elements_(rows, ((columns + kPerLine - 1) / kPerLine | 1) * kPerLine) {}

  static GridOf zeros(int64_t rows, int64_t columns) {
    GridOf grid(rows, columns);
    grid.elements_.setZero();
    return grid;
  }

  // False until it is given a size, even one of 0.
  explicit operator bool() const { return elements_.cols() > 0; }
  [[nodiscard]] int64_t rows() const { return elements_.rows(); }
  [[nodiscard]] int64_t columns() const { return columns_; }
  [[nodiscard]] int64_t packs() const { return packs_for<P>(columns_); }
  [[nodiscard]] int64_t stride() const { return elements_.cols(); }

  // A row as packs, and as an Eigen array.
  P* operator[](int64_t i) { return reinterpret_cast<P*>(elements_.data() + i * elements_.cols()); }
  const P* operator[](int64_t i) const {
    return reinterpret_cast<const P*>(elements_.data() + i * elements_.cols());
  }
  auto row(int64_t i) { return elements_.row(i).head(columns_); }
  [[nodiscard]] auto row(int64_t i) const { return elements_.row(i).head(columns_); }

 private:
  static constexpr int64_t kPerLine = kCacheLine / sizeof(Element<P>);

  int64_t columns_ = 0;
  Eigen::Array<Element<P>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor> elements_;
};

using Grid = GridOf<Pack>;
using FloatGrid = GridOf<FloatPack>;

// Calls visit(i, j) for pack j of row i.
template <class Visit>
void each_pack(const Grid& grid, Visit visit) {
  const int64_t packs = grid.packs();
  for (int64_t i = 0; i < grid.rows(); ++i) {
    for (int64_t j = 0; j < packs; ++j) visit(i, j);
  }
}

// A grid of the same size whose packs are make(i, j).
template <class Make>
Grid grid_like(const Grid& other, Make make) {
  Grid grid(other.rows(), other.columns());
  each_pack(grid, [&](int64_t i, int64_t j) { grid[i][j] = make(i, j); });
  return grid;
}

// The largest lane of size(i, j) over a grid, or 0.
template <class Size>
double largest_in(const Grid& grid, Size size) {
  Pack most{};
  each_pack(grid, [&](int64_t i, int64_t j) { most = max(most, size(i, j)); });
  return max_of(most);
}

// Writes x as the elements from j · kLanes on.
inline void store(FloatPack* row, int64_t j, Pack x) {
  using Floats [[gnu::vector_size(kPackBytes / 2)]] = float;
  reinterpret_cast<Floats*>(row)[j] = __builtin_convertvector(x, Floats);
}

}  // namespace attncheck::softmax
