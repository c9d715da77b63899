// Lines of uncertain numbers that are about to be summed.
#pragma once

#include "reference/softmax/tiling/grid.hpp"

namespace attncheck::softmax {

// A view of one line, pack by pack.
struct Line {
  Pack* value;
  Pack* variance;
  Pack* systematic;

  Packed operator[](int64_t j) const { return {value[j], variance[j], systematic[j]}; }
  void set(int64_t j, const Packed& x) const {
    value[j] = x.value;
    variance[j] = x.variance;
    systematic[j] = x.systematic;
  }
  // Sets each pack to make(j). Without `bounds` the errors are left as they are, so that the
  // compiler drops their formulas.
  template <class Make>
  void fill(int64_t packs, bool bounds, Make make) const {
    if (bounds) {
      for (int64_t j = 0; j < packs; ++j) set(j, make(j));
    } else {
      for (int64_t j = 0; j < packs; ++j) value[j] = make(j).value;
    }
  }
};

struct Lines {
  Lines() = default;
  Lines(int64_t count, int64_t length)
      : value(count, length), variance(count, length), systematic(count, length) {}

  Line operator[](int64_t i) { return {value[i], variance[i], systematic[i]}; }
  [[nodiscard]] Scalar at(int64_t i, int64_t column) const {
    return {value.row(i)[column], variance.row(i)[column], systematic.row(i)[column]};
  }
  void set(int64_t i, int64_t column, const Scalar& x) {
    value.row(i)[column] = x.value;
    variance.row(i)[column] = x.variance;
    systematic.row(i)[column] = x.systematic;
  }
  // Replaces pack j of line i, x, by change(i, j, x).
  template <class Change>
  void update(Change change) {
    for (int64_t i = 0; i < value.rows(); ++i) {
      const Line line = (*this)[i];
      line.fill(value.packs(), true, [&](int64_t j) { return change(i, j, line[j]); });
    }
  }

  Grid value;
  Grid variance;
  Grid systematic;
};

}  // namespace attncheck::softmax
