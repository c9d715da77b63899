// Packs of a matrix's rows, and sums over their lanes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "reference/simd/pack.hpp"

namespace attncheck::linear {

using simd::kLanes;
using simd::Pack;

constexpr int64_t parts_in(int64_t count, int64_t part) { return (count + part - 1) / part; }

// Unlike memcpy, a store through this type can change nothing but doubles.
using UnalignedPack [[gnu::aligned(sizeof(double))]] = Pack;

inline Pack load(const double* from) { return *reinterpret_cast<const UnalignedPack*>(from); }
inline void store(double* to, Pack x) { *reinterpret_cast<UnalignedPack*>(to) = x; }

// Calls body(0) … body(N − 1) with no loop, so that arrays of packs stay in registers.
template <size_t N, class Body>
[[gnu::always_inline]] inline void unrolled(Body body) {
#pragma GCC unroll 16
  for (size_t n = 0; n < N; ++n) body(n);
}

// Pack `i` of a row, with zeros past its end.
inline Pack load(const double* row, int64_t i, int64_t length) {
  const int64_t left = length - i * kLanes;
  if (left >= kLanes) [[likely]]
    return load(row + i * kLanes);
  Pack x{};
  unrolled<kLanes - 1>([&](int64_t n) { x[n] = n < left ? row[i * kLanes + n] : 0; });
  return x;
}

inline void store(double* row, int64_t i, int64_t length, Pack x) {
  const int64_t left = length - i * kLanes;
  if (left >= kLanes) [[likely]]
    return store(row + i * kLanes, x);
  unrolled<kLanes - 1>([&](int64_t n) {
    if (n < left) row[i * kLanes + n] = x[n];
  });
}

// By value, unlike std::max, so that loops with it vectorise.
template <class Number>
Number larger(Number a, Number b) {
  return a > b ? a : b;
}

// The sums of neighbouring lanes, first a's and then b's.
template <size_t... Lane>
Pack pair_sums(Pack a, Pack b, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (2 * Lane)...) +
         __builtin_shufflevector(a, b, (2 * Lane + 1)...);
}

// The sum of each pack's lanes. `Spread` lanes are still to be added up for each of the N sums.
template <size_t N, int64_t Spread = kLanes, size_t Packs>
[[gnu::always_inline]] inline std::array<double, N> totals(const std::array<Pack, Packs>& x) {
  if constexpr (Spread == 1) {
    std::array<double, N> sums;
    unrolled<N>([&](size_t n) { sums[n] = x[n / kLanes][n % kLanes]; });
    return sums;
  } else {
    std::array<Pack, (Packs + 1) / 2> halved;
    unrolled<(Packs + 1) / 2>([&](size_t n) {
      halved[n] = pair_sums(x[2 * n], x[std::min(2 * n + 1, Packs - 1)],
                            std::make_index_sequence<kLanes>());
    });
    return totals<N, Spread / 2>(halved);
  }
}

// N sums along rows of this length. terms(at) gives an array of their terms, where at(row) is a
// pack or a single element.
template <size_t N, class Terms>
[[gnu::always_inline]] inline std::array<double, N> sums_along(int64_t length, Terms terms) {
  std::array<double, N> sums{};
  int64_t i = 0;
  if (length >= kLanes) {
    std::array<Pack, N> packs{};
    for (; i + kLanes <= length; i += kLanes) {
      const auto more = terms([i](const double* row) { return load(row + i); });
      unrolled<N>([&](size_t n) { packs[n] += more[n]; });
    }
    sums = totals<N>(packs);
  }
  for (; i < length; ++i) {
    const auto more = terms([i](const double* row) { return row[i]; });
    unrolled<N>([&](size_t n) { sums[n] += more[n]; });
  }
  return sums;
}

// A matrix that is changed and read once for each token. Its rows are padded to whole packs, and
// to whole blocks that share their loads.
class PackedRows {
 public:
  static constexpr int64_t kBlock = 4;

  PackedRows(int64_t rows, int64_t columns)
      : blocks_(parts_in(rows, kBlock)),
        width_(parts_in(columns, kLanes)),
        cells_(blocks_ * width_) {}

  void add(int64_t row, int64_t column, double x) { pack(row, column)[column % kLanes] += x; }
  double at(int64_t row, int64_t column) { return pack(row, column)[column % kLanes]; }

  // change(row, i, pack) may change pack i of a row, and gives its terms of sums[row].
  template <class Change>
  void update(double* sums, Change change) {
    for (int64_t block = 0; block < blocks_; ++block) {
      std::array<Pack, kBlock> terms{};
      auto* cells = &cells_[block * width_];
      for (int64_t i = 0, width = width_; i < width; ++i) {
        std::array<Pack, kBlock> x;
        unrolled<kBlock>([&](size_t n) { x[n] = cells[i][n]; });
        unrolled<kBlock>([&](size_t n) { terms[n] += change(block * kBlock + n, i, x[n]); });
        unrolled<kBlock>([&](size_t n) { cells[i][n] = x[n]; });
      }
      std::ranges::copy(totals<kBlock>(terms), sums + block * kBlock);
    }
  }

 private:
  Pack& pack(int64_t row, int64_t column) {
    return cells_[row / kBlock * width_ + column / kLanes][row % kBlock];
  }

  int64_t blocks_;
  int64_t width_;
  std::vector<std::array<Pack, kBlock>> cells_;
};

}  // namespace attncheck::linear
