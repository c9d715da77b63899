// A matrix whose rows are whole, aligned packs.
#pragma once

#include <cstring>
#include <memory>
#include <type_traits>

#include "reference/simd/pack.hpp"

namespace attncheck::simd {

inline constexpr int64_t kCacheLine = 64;

template <class P>
using Element = std::conditional_t<std::is_same_v<P, Pack>, double, float>;

template <class P>
inline constexpr int64_t kLanesOf = sizeof(P) / sizeof(Element<P>);

// How many packs hold that many elements.
template <class P = Pack>
constexpr int64_t packs_for(int64_t elements) {
  return (elements + kLanesOf<P> - 1) / kLanesOf<P>;
}

template <class P>
class GridOf {
 public:
  GridOf() = default;
  // Its elements are not set. Rows lie an odd number of cache lines apart, or a column would crowd
  // into a few of the cache's sets.
  GridOf(int64_t rows, int64_t columns)
      : rows_(rows),
        columns_(columns),
        stride_(((packs() * kPackBytes + kCacheLine - 1) / kCacheLine | 1) * kCacheLine /
                kPackBytes),
        memory_(new char[bytes() + kCacheLine]),
        first_(reinterpret_cast<P*>(memory_.get() +
                                    -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine)) {}

  static GridOf zeros(int64_t rows, int64_t columns) {
    GridOf grid(rows, columns);
    std::memset(grid.first_, 0, grid.bytes());
    return grid;
  }

  // False until it is given a size, even one of 0.
  explicit operator bool() const { return memory_ != nullptr; }
  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t columns() const { return columns_; }
  [[nodiscard]] int64_t packs() const { return packs_for<P>(columns_); }
  [[nodiscard]] int64_t stride() const { return stride_; }  // in packs

  // A row as packs, and as elements.
  P* operator[](int64_t i) { return first_ + i * stride_; }
  const P* operator[](int64_t i) const { return first_ + i * stride_; }
  Element<P>* row(int64_t i) { return reinterpret_cast<Element<P>*>((*this)[i]); }
  [[nodiscard]] const Element<P>* row(int64_t i) const {
    return reinterpret_cast<const Element<P>*>((*this)[i]);
  }

 private:
  [[nodiscard]] int64_t bytes() const { return rows_ * stride_ * kPackBytes; }

  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t stride_ = 0;
  std::unique_ptr<char[]> memory_;
  P* first_ = nullptr;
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

// Starts to bring memory into the second-level cache. Any address will do.
inline void fetch(const void* address) { __builtin_prefetch(address, 0, 2); }
inline void fetch(const void* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) fetch(static_cast<const char*>(start) + at);
}

// Writes x as the elements from j · kLanes on.
inline void store(double* row, int64_t j, Pack x) { reinterpret_cast<Pack*>(row)[j] = x; }
inline void store(float* row, int64_t j, Pack x) {
  using Floats [[gnu::vector_size(kPackBytes / 2)]] = float;
  reinterpret_cast<Floats*>(row)[j] = __builtin_convertvector(x, Floats);
}

}  // namespace attncheck::simd
