// Decay within a chunk, as operands of products. G is the sum of the log gates up to and including
// a token. Every exponent is G[later] - G[earlier], so none is positive.
#pragma once

#include "kernels/chunked/product.hpp"

namespace attncheck::inline ATTNCHECK_TARGET {
namespace chunked {

// Pivots: beside these, a power of two h puts one after the first h of every 2 h tokens.
inline constexpr int kNoPivot = 0;
inline constexpr int kChunkStart = -1;
inline constexpr int kChunkEnd = kTile;

// The token after which the pivot of token `row` lies.
ATTNCHECK_DEVICE int pivot_of(int row, int pivots, int rows) {
  return pivots == kChunkStart ? -1 : smaller((row & -(2 * pivots)) + pivots, rows) - 1;
}

ATTNCHECK_DEVICE float decay_between(float earlier_sum, float later_sum) {
  return exponential(later_sum - earlier_sum);
}

// G of one chunk, as [token, key channel]. One gate for all channels has a column stride of 0.
struct Gates {
  Matrix sums;
  bool by_channel;

  // What is left after token `later` of what the state held after token `earlier`, which may be -1.
  ATTNCHECK_DEVICE float decay(int earlier, int later, int channel) const {
    const float before = earlier < 0 ? 0 : sums.at<float>(earlier, channel);
    return decay_between(before, sums.at<float>(later, channel));
  }

  ATTNCHECK_DEVICE float about_pivot(int row, int channel, int pivots) const {
    if (pivots == kNoPivot) return 1;
    const int pivot = pivot_of(row, pivots, sums.rows);
    return decay(smaller(row, pivot), larger(row, pivot), channel);
  }

  ATTNCHECK_DEVICE float across_chunk(int channel) const {
    return decay(-1, sums.rows - 1, channel);
  }

  // The part of a pair's decay that its two operands do not carry.
  ATTNCHECK_DEVICE float of_pair(int i, int j) const { return by_channel ? 1 : decay(j, i, 0); }
};

// Queries or keys, each times the decay between its token and its pivot.
struct Decayed {
  int rows;
  int columns;
  Matrix plain;
  Gates gates;
  int pivots;

  ATTNCHECK_DEVICE float factor(int row, int column) const {
    return gates.about_pivot(row, column, pivots);
  }

  ATTNCHECK_DEVICE float operator()(int row, int column) const {
    return plain.holds(row, column) ? plain(row, column) * factor(row, column) : 0;
  }

  ATTNCHECK_DEVICE Decayed columns_from(int first) const {
    const Matrix part = plain.columns_from(first);
    return {rows, part.columns, part, {gates.sums.columns_from(first), gates.by_channel}, pivots};
  }
};

ATTNCHECK_DEVICE Decayed decayed(const Matrix& plain, const Gates& gates, int pivots) {
  return {plain.rows, plain.columns, plain, gates, pivots};
}

// The pairs of tokens j <= i with low <= i xor j < high, which one product serves.
//
// A gate for each channel does not factor out of q . k, so it must go into the operands, about a
// pivot that lies between j and i. The level [h, 2 h) halves each sub-chunk of 2 h tokens, and
// pairs the second half with the first. Six such levels and the diagonal, [0, 1), cover a chunk.
struct Level {
  int low;
  int high;

  ATTNCHECK_DEVICE bool holds(int i, int j) const {
    return j <= i && (i ^ j) >= low && (i ^ j) < high;
  }
  ATTNCHECK_DEVICE int group() const { return larger(high, kPiece); }
  ATTNCHECK_DEVICE int pivots(const Gates& gates) const {
    return gates.by_channel ? low : kNoPivot;
  }
};

inline constexpr int kWithDiagonal = 0;  // as the `low` of a first level
inline constexpr int kBelowDiagonal = 1;

ATTNCHECK_DEVICE Level level_from(int low, const Gates& gates) {
  return {low, gates.by_channel ? larger(1, 2 * low) : kTile};
}

// A [token, token] matrix of fp32, with zeros outside a level. What is stored there is not read.
struct Pairs {
  int rows;
  int columns;
  Matrix stored;
  Level level;

  ATTNCHECK_DEVICE float operator()(int i, int j) const {
    return i < rows && level.holds(i, j) ? stored.at<float>(i, j) : 0;
  }
};

ATTNCHECK_DEVICE Pairs pairs(const Matrix& stored, Level level) {
  return {stored.rows, stored.rows, stored, level};
}

}  // namespace chunked
}  // namespace attncheck::inline ATTNCHECK_TARGET
